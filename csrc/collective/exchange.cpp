#include "collective/exchange.h"

#include <algorithm>
#include <cstring>

namespace roundel {
namespace {

constexpr size_t kLine = 64;
// Up to this size a second barrier costs more than having every rank reduce everything.
constexpr size_t kSmallBytes = 8 << 10;

// Spans laid end to end.
class Run {
 public:
  explicit Run(const std::vector<Span>& spans) : spans_(spans) {
    ends_.reserve(spans.size());
    for (const Span& span : spans) ends_.push_back(bytes() + span.bytes);
  }

  size_t bytes() const { return ends_.empty() ? 0 : ends_.back(); }

  // Calls visit(data, offset from `begin`, bytes) for each piece of [begin, begin + bytes).
  template <class Visit>
  void each(size_t begin, size_t bytes, Visit visit) const {
    size_t index = std::upper_bound(ends_.begin(), ends_.end(), begin) - ends_.begin();
    for (size_t done = 0; done < bytes; ++index) {
      const size_t left = ends_[index] - (begin + done), length = std::min(left, bytes - done);
      if (length) visit(spans_[index].data + spans_[index].bytes - left, done, length);
      done += length;
    }
  }
  void read(size_t begin, size_t bytes, char* to) const {
    each(begin, bytes, [&](char* data, size_t at, size_t length) { std::memcpy(to + at, data, length); });
  }
  void write(size_t begin, size_t bytes, const char* from) const {
    each(begin, bytes, [&](char* data, size_t at, size_t length) { std::memcpy(data, from + at, length); });
  }

 private:
  const std::vector<Span>& spans_;
  std::vector<size_t> ends_;
};

size_t remaining(size_t total, size_t done, size_t most) {
  return std::min(total - std::min(total, done), most);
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

}  // namespace

void allreduce(Window& window, const std::vector<Span>& spans, Dtype dtype, Combine combine, double scale) {
  const Run run(spans);
  const int size = window.size();
  std::vector<const char*> inputs(size);
  const auto reduce_into = [&](char* out, size_t offset, size_t bytes) {
    for (int rank = 0; rank < size; ++rank) inputs[rank] = window.incoming(rank) + offset;
    reduce(dtype, combine, inputs.data(), size, bytes, scale, out);
  };
  for (size_t begin = 0; begin < run.bytes(); begin += window.chunk_bytes()) {
    const size_t bytes = remaining(run.bytes(), begin, window.chunk_bytes());
    run.read(begin, bytes, window.outgoing());
    window.barrier();
    if (size == 2 || bytes <= kSmallBytes) {
      run.each(begin, bytes, reduce_into);
      continue;
    }
    // Each rank reduces one part for all, so a rank's work does not grow with the number of ranks.
    const size_t part = (bytes / size / kLine + 1) * kLine, mine = window.rank() * part;
    reduce_into(window.outgoing(), mine, remaining(bytes, mine, part));
    window.barrier();
    for (int rank = 0; rank < size; ++rank)
      run.write(begin + rank * part, remaining(bytes, rank * part, part), window.incoming(rank));
  }
}

void broadcast(Window& window, const std::vector<Span>& spans, int root) {
  const Run run(spans);
  for (size_t begin = 0; begin < run.bytes(); begin += window.chunk_bytes()) {
    const size_t bytes = remaining(run.bytes(), begin, window.chunk_bytes());
    if (window.rank() == root) run.read(begin, bytes, window.outgoing());
    window.barrier();
    if (window.rank() != root) run.write(begin, bytes, window.incoming(root));
  }
}

void alltoall(Window& window, const std::vector<Span>& sent, const std::vector<Span>& received) {
  const int me = window.rank(), size = window.size();
  const size_t lane = (window.chunk_bytes() - kLine) / (size - 1) / kLine * kLine;
  const auto lane_at = [&](int from, int to) { return kLine + (to - (to > from)) * lane; };
  size_t my_longest = 0;
  for (int rank = 0; rank < size; ++rank)
    if (rank != me) my_longest = std::max(my_longest, sent[rank].bytes);
  if (sent[me].bytes) std::memcpy(received[me].data, sent[me].data, sent[me].bytes);

  // All ranks must pass the same number of barriers. They learn how many at the first.
  for (size_t done = 0, longest = 1; done < longest; done += lane) {
    put_length(window, my_longest);
    for (int rank = 0; rank < size; ++rank)
      if (const size_t bytes = remaining(sent[rank].bytes, done, lane); bytes && rank != me)
        std::memcpy(window.outgoing() + lane_at(me, rank), sent[rank].data + done, bytes);
    window.barrier();
    for (int rank = 0; rank < size; ++rank) {
      longest = std::max<size_t>(longest, get_length(window, rank));
      if (const size_t bytes = remaining(received[rank].bytes, done, lane); bytes && rank != me)
        std::memcpy(received[rank].data + done, window.incoming(rank) + lane_at(rank, me), bytes);
    }
  }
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
