#include "collective/mesh.h"

#include "collective/reducer.h"

namespace roundel {
namespace {

// Up to this much in all, sending everything to everyone beats a second hop.
constexpr size_t kSmallBytes = 64 << 10;
constexpr size_t kChunkBytes = 256 << 10, kSmallestChunkBytes = 32 << 10;
// How many chunks are on their way while one is reduced. They hide the network's latency.
constexpr size_t kDepth = 2;

template <class Visit>
void each_peer(const Links& links, Visit visit) {
  for (int peer = 0; peer < links.size(); ++peer)
    if (peer != links.rank()) visit(peer);
}

// Reduces every rank's `parts[this rank]` into `results`, and calls reduced(begin, most) after each chunk.
template <class Reduced>
void reduce_parts(Links& links, const std::vector<Run>& parts, const Run& results, Reduction reduction,
                  Reduced reduced) {
  const int me = links.rank(), size = links.size();
  const size_t end = longest(parts);
  const size_t chunk =
      std::min(to_lines(std::max(kChunkBytes / (size - 1), kSmallestChunkBytes)), to_lines(end));
  char* const scratch = links.scratch(kDepth * size * chunk);
  const auto landing = [&](size_t begin, int peer) {
    return scratch + (begin / chunk % kDepth * size + peer) * chunk;
  };
  std::deque<Links::Marks> marks;
  const auto post = [&](size_t begin) {
    each_peer(links, [&](int peer) {
      links.send(peer, parts[peer], begin, chunk);
      links.expect(peer, {landing(begin, peer), remaining(parts[me].bytes(), begin, chunk)});
    });
    marks.push_back(links.marks());
  };
  Reducer reducer(me, size, parts[me], results, reduction);
  for (size_t begin = 0, posted = 0; begin < end; begin += chunk) {
    for (; posted < std::min(end, begin + kDepth * chunk); posted += chunk) post(posted);
    links.wait_for(marks.front());
    marks.pop_front();
    reducer(begin, chunk, [&](int peer) { return landing(begin, peer); });
    reduced(begin, chunk);
  }
  links.finish();
}

std::vector<Spans> share_out(const Run& run, int size) {
  const size_t share = to_lines(run.bytes() / size + 1);
  std::vector<Spans> shares(size);
  for (int rank = 0; rank < size; ++rank)
    run.each(rank * share, share,
             [&](char* data, size_t, size_t bytes) { shares[rank].push_back({data, bytes}); });
  return shares;
}

}  // namespace

void allreduce(Links& links, const Spans& sent, const Spans& received, Reduction reduction) {
  const Run own(sent), whole(received);
  const int me = links.rank(), size = links.size();
  if (own.bytes() * (size - 1) <= kSmallBytes) {
    const size_t stride = to_lines(own.bytes());
    char* const scratch = links.scratch(size * stride);
    each_peer(links, [&](int peer) {
      links.send(peer, own, 0, stride);
      links.expect(peer, {scratch + peer * stride, own.bytes()});
    });
    links.finish();
    Reducer(me, size, own, whole, reduction)(0, stride, [&](int peer) { return scratch + peer * stride; });
    return;
  }
  const std::vector<Spans> inputs = share_out(own, size), outputs = share_out(whole, size);
  const std::vector<Run> results = runs(outputs);
  // A peer's result may land on what was sent to it, since it cannot have been computed before that arrived.
  reduce_parts(links, runs(inputs), results[me], reduction, [&](size_t begin, size_t most) {
    each_peer(links, [&](int peer) {
      links.send(peer, results[me], begin, most);
      links.expect(peer, results[peer], begin, most);
    });
  });
}

void reducescatter(Links& links, const std::vector<Spans>& sent, const Spans& received, Reduction reduction) {
  reduce_parts(links, runs(sent), Run(received), reduction, [](size_t, size_t) {});
}

// Down a binary tree, each chunk being passed on while the next arrives.
void broadcast(Links& links, const Spans& spans, int root) {
  const Run run(spans);
  const int size = links.size(), node = (links.rank() - root + size) % size;
  for (size_t begin = 0; begin < run.bytes(); begin += kChunkBytes) {
    if (node) {
      links.expect(((node - 1) / 2 + root) % size, run, begin, kChunkBytes);
      links.wait_for(links.marks());
    }
    for (int child = 2 * node + 1; child < std::min(size, 2 * node + 3); ++child)
      links.send((child + root) % size, run, begin, kChunkBytes);
  }
  links.finish();
}

void allgather(Links& links, const Spans& sent, const std::vector<Spans>& received) {
  const Run own(sent);
  const std::vector<Run> results = runs(received);
  each_peer(links, [&](int peer) {
    links.send(peer, own, 0, own.bytes());
    links.expect(peer, results[peer], 0, results[peer].bytes());
  });
  links.finish();
  own.copy_to(results[links.rank()], 0, own.bytes(), false);
}

void alltoall(Links& links, const Spans& sent, const Spans& received) {
  each_peer(links, [&](int peer) {
    const Spans theirs{sent[peer]};
    links.send(peer, Run(theirs), 0, sent[peer].bytes);
    links.expect(peer, received[peer]);
  });
  links.finish();
  if (const Span own = sent[links.rank()]; own.bytes)
    std::memcpy(received[links.rank()].data, own.data, own.bytes);
}

}  // namespace roundel
