// Many tensors seen as one run of bytes, which is how collectives fuse them with no packing step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "collective/copy.h"

namespace roundel {

struct Span {
  char* data;
  size_t bytes;
};
using Spans = std::vector<Span>;

class Run {
 public:
  explicit Run(const Spans& spans) : spans_(spans) {
    ends_.reserve(spans.size());
    for (const Span& span : spans) ends_.push_back(bytes() + span.bytes);
  }

  size_t bytes() const { return ends_.empty() ? 0 : ends_.back(); }

  // Calls visit(data, offset from `begin`, bytes) for each piece of [begin, begin + most) that is in the run.
  template <class Visit>
  void each(size_t begin, size_t most, Visit visit) const {
    size_t index = std::upper_bound(ends_.begin(), ends_.end(), begin) - ends_.begin();
    for (size_t done = 0; done < most && index < ends_.size(); ++index) {
      const size_t left = ends_[index] - (begin + done), length = std::min(left, most - done);
      if (length) visit(spans_[index].data + spans_[index].bytes - left, done, length);
      done += length;
    }
  }
  void read(size_t begin, size_t most, char* to, bool past_cache) const {
    each(begin, most, [&](char* data, size_t at, size_t length) {
      if (data != to + at) copy_bytes(to + at, data, length, past_cache);
    });
  }
  void write(size_t begin, size_t most, const char* from, bool past_cache) const {
    each(begin, most,
         [&](char* data, size_t at, size_t length) { copy_bytes(data, from + at, length, past_cache); });
  }
  void copy_to(const Run& other, size_t begin, size_t most, bool past_cache) const {
    other.each(begin, most,
               [&](char* data, size_t at, size_t length) { read(begin + at, length, data, past_cache); });
  }

 private:
  const Spans& spans_;
  std::vector<size_t> ends_;
};

inline std::vector<Run> runs(const std::vector<Spans>& lists) {
  return std::vector<Run>(lists.begin(), lists.end());
}

inline size_t longest(const std::vector<Run>& runs) {
  size_t most = 0;
  for (const Run& run : runs) most = std::max(most, run.bytes());
  return most;
}

inline size_t remaining(size_t total, size_t done, size_t most) {
  return std::min(total - std::min(total, done), most);
}

// Cuts fall between cache lines, and so between elements.
constexpr size_t kLine = 64;
inline size_t to_lines(size_t bytes) { return (bytes + kLine - 1) / kLine * kLine; }

}  // namespace roundel
