#include "collective/pod.h"

#include <algorithm>
#include <cstring>

#include "collective/reducer.h"

namespace roundel {
namespace {

// Up to this size a second barrier costs more than having every rank reduce everything.
constexpr size_t kSmallBytes = 8 << 10;

// A larger result has left the cache by the time that it is whole. A long broadcast comes in parts, which are
// known by their own size.
constexpr size_t kCachedBytes = 32 << 20, kCachedPartBytes = 8 << 20;

// Copies a part of `run` to that place in this rank's next buffer.
void put(Window& window, const Run& run, size_t begin, size_t most, size_t at = 0) {
  run.read(begin, most, window.outgoing() + at, window.stores().past_cache());
}

// Messages and alltoall start each buffer with a length, on a cache line of its own.
void put_length(Window& window, uint64_t length) { std::memcpy(window.outgoing(), &length, sizeof length); }

uint64_t get_length(const Window& window, int rank) {
  uint64_t length;
  std::memcpy(&length, window.incoming(rank), sizeof length);
  return length;
}

constexpr size_t kMessageBytes = Window::kBufferBytes - sizeof(uint64_t);

void put_message(Window& window, std::string_view message, size_t from) {
  put_length(window, message.size());
  if (from < message.size()) message.copy(window.outgoing() + sizeof(uint64_t), kMessageBytes, from);
}

std::string_view get_message(const Window& window, int rank, size_t from) {
  return {window.incoming(rank) + sizeof(uint64_t), remaining(get_length(window, rank), from, kMessageBytes)};
}

// A buffer cut up so that each other rank has a lane of its own.
struct Lanes {
  explicit Lanes(const Window& window)
      : bytes((window.chunk_bytes() - kLine) / (window.size() - 1) / kLine * kLine) {}
  size_t at(int from, int to) const { return kLine + (to - (to > from)) * bytes; }

  const size_t bytes;
};

// Two ranks swap buffers at each barrier: each puts its next chunk into the cache lines that it has just
// read, so a line crosses between the cores once per chunk. However often they swap, a rank's last read is
// from a buffer that the other does not write before the next barrier.
void allreduce_pair(Window& window, const Run& own, Reducer& reducer) {
  const size_t chunk = window.chunk_bytes();
  own.read(0, chunk, window.outgoing(), false);
  window.barrier();
  char *reading = window.incoming(1 - window.rank()), *next = window.incoming(window.rank());
  for (size_t begin = 0; begin < own.bytes(); begin += chunk) {
    if (begin) window.barrier();
    reducer(begin, chunk, [&](int) { return reading; });
    own.read(begin + chunk, chunk, reading, false);
    std::swap(reading, next);
  }
}

}  // namespace

void allreduce(Window& window, const Spans& sent, const Spans& received, Reduction reduction) {
  const Run own(sent), results(received);
  const int me = window.rank(), size = window.size();
  Reducer reducer(me, window.size(), own, results, reduction);
  if (size == 2) return allreduce_pair(window, own, reducer);
  window.stores().expect(own.bytes() / window.chunk_bytes());
  for (size_t begin = 0; begin < own.bytes(); begin += window.chunk_bytes()) {
    const size_t bytes = remaining(own.bytes(), begin, window.chunk_bytes());
    if (bytes <= kSmallBytes) {
      put(window, own, begin, bytes);
      window.barrier();
      reducer(begin, bytes, [&](int rank) { return window.incoming(rank); });
      continue;
    }
    // Each rank reduces one part for all, so a rank's work does not grow with the number of ranks.
    const size_t part = to_lines(bytes / size + 1);
    const auto length = [&](int rank) { return remaining(bytes, rank * part, part); };
    for (int rank = 0; rank < size; ++rank)
      if (rank != me) put(window, own, begin + rank * part, length(rank), rank * part);
    window.barrier();
    reducer(begin + me * part, length(me), [&](int rank) { return window.incoming(rank) + me * part; });
    put(window, results, begin + me * part, length(me));
    window.barrier();
    for (int rank = 0; rank < size; ++rank)
      if (rank != me) results.write(begin + rank * part, length(rank), window.incoming(rank), false);
  }
}

void broadcast(Window& window, const Spans& spans, int root) {
  const Run run(spans);
  const size_t chunk = window.chunk_bytes();
  window.stores().expect(run.bytes() / chunk);
  for (size_t begin = 0; begin < run.bytes(); begin += chunk) {
    if (window.rank() == root) put(window, run, begin, chunk);
    window.barrier();
    if (window.rank() != root) run.write(begin, chunk, window.incoming(root), run.bytes() > kCachedPartBytes);
  }
}

void allgather(Window& window, const Spans& sent, const std::vector<Spans>& received) {
  const Run own(sent);
  const std::vector<Run> results = runs(received);
  const size_t chunk = window.chunk_bytes(), end = longest(results);
  const bool is_large = end * window.size() > kCachedBytes;
  window.stores().expect(end / chunk);
  for (size_t begin = 0; begin < end; begin += chunk) {
    put(window, own, begin, chunk);
    own.copy_to(results[window.rank()], begin, chunk, is_large);
    window.barrier();
    for (int rank = 0; rank < window.size(); ++rank)
      if (rank != window.rank()) results[rank].write(begin, chunk, window.incoming(rank), is_large);
  }
}

void reducescatter(Window& window, const std::vector<Spans>& sent, const Spans& received,
                   Reduction reduction) {
  const int me = window.rank();
  const std::vector<Run> parts = runs(sent);
  const Run results(received);
  const Lanes lanes(window);
  Reducer reducer(me, window.size(), parts[me], results, reduction);
  window.stores().expect(longest(parts) / lanes.bytes);
  for (size_t begin = 0, end = longest(parts); begin < end; begin += lanes.bytes) {
    for (int rank = 0; rank < window.size(); ++rank)
      if (rank != me) put(window, parts[rank], begin, lanes.bytes, lanes.at(me, rank));
    window.barrier();
    reducer(begin, lanes.bytes, [&](int rank) { return window.incoming(rank) + lanes.at(rank, me); });
  }
}

void alltoall(Window& window, const Spans& sent, const Spans& received) {
  const int me = window.rank(), size = window.size();
  const Lanes lanes(window);
  size_t my_longest = 0;
  for (int rank = 0; rank < size; ++rank)
    if (rank != me) my_longest = std::max(my_longest, sent[rank].bytes);
  const bool is_large = Run(received).bytes() > kCachedBytes;

  // All ranks must pass the same number of barriers. They learn how many at the first.
  size_t done = 0;
  for (size_t longest = 1; done < longest; done += lanes.bytes) {
    put_length(window, my_longest);
    for (int rank = 0; rank < size; ++rank) {
      const size_t bytes = remaining(sent[rank].bytes, done, lanes.bytes);
      if (!bytes) continue;
      char* const to = rank == me ? received[me].data + done : window.outgoing() + lanes.at(me, rank);
      copy_bytes(to, sent[rank].data + done, bytes, rank == me ? is_large : window.stores().past_cache());
    }
    window.barrier();
    for (int rank = 0; rank < size; ++rank) {
      longest = std::max<size_t>(longest, get_length(window, rank));
      if (const size_t bytes = remaining(received[rank].bytes, done, lanes.bytes); bytes && rank != me)
        copy_bytes(received[rank].data + done, window.incoming(rank) + lanes.at(rank, me), bytes, is_large);
    }
    if (!done) window.stores().expect((longest - 1) / lanes.bytes);
  }
  if (done < sent[me].bytes)
    copy_bytes(received[me].data + done, sent[me].data + done, sent[me].bytes - done, is_large);
}

void post_message(Window& window, std::string_view mine) {
  put_message(window, mine, 0);
  window.arrive();
}

std::vector<std::string> collect_messages(Window& window, std::string_view mine) {
  bool all_equal = true;
  size_t longest = 0;
  for (int rank = 0; rank < window.size(); ++rank) {
    longest = std::max<size_t>(longest, get_length(window, rank));
    all_equal = all_equal && get_message(window, rank, 0) == mine;
  }
  if (all_equal && longest <= kMessageBytes) return {};

  std::vector<std::string> messages(window.size());
  for (size_t from = 0; from < longest; from += kMessageBytes) {
    if (from) {
      put_message(window, mine, from);
      window.barrier();
    }
    for (int rank = 0; rank < window.size(); ++rank) messages[rank] += get_message(window, rank, from);
  }
  return messages;
}

}  // namespace roundel
