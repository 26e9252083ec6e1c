// Chooses how a rank writes to the window. Between cores that share a cache, ordinary stores are the faster
// by a third. Between dies or sockets, each line must first be taken back from the reader's cache, and stores
// that go straight to memory are three times as fast. Ranks move, and a virtual machine hides its dies, so
// both ways are timed now and then. The choice changes no result, and the ranks need not agree on it.
#pragma once

#include <algorithm>
#include <cstddef>

#include "collective/clock.h"

namespace roundel {

class Stores {
 public:
  bool past_cache() const { return lap_ <= 2 * kLaps ? lap_ > kLaps : past_cache_; }

  // That many chunks will follow, a barrier or two apart. Every rank says the same, and so all try together.
  void expect(size_t chunks) {
    if (chunks > 2 * kLaps && lap_ > kBetweenTrials) lap_ = 0;
  }

  void note_barrier() {
    if (lap_ <= 2 * kLaps) times_[lap_] = now();
    if (lap_++ == 2 * kLaps) past_cache_ = cost(2 * kLaps) < 0.9 * cost(kLaps);
  }

 private:
  // The first two laps of each way still feel the other, and one of the next two pairs may be interrupted.
  static constexpr size_t kLaps = 6, kBetweenTrials = 512;

  double cost(size_t end) const {
    return std::min(times_[end] - times_[end - 2], times_[end - 2] - times_[end - 4]);
  }

  size_t lap_ = kBetweenTrials + 1;
  double times_[2 * kLaps + 1] = {};
  bool past_cache_ = false;
};

}  // namespace roundel
