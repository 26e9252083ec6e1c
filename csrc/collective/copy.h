#pragma once

#include "cpu.h"

namespace roundel {

// A memcpy. `past_cache` asks for stores that do not first fetch the lines they fill, nor keep them.
inline void copy_bytes(char* to, const char* from, size_t bytes, bool past_cache) {
  if (past_cache && bytes >= 4096) {
    const size_t head = -reinterpret_cast<uintptr_t>(to) % 64, end = bytes - (bytes - head) % 64;
    std::memcpy(to, from, head);
    with_widest_vectors([=](auto width) __attribute__((always_inline)) {
      for (size_t at = head; at < end; at += 4 * width) {
        typename VectorOf<width>::Type values;
        std::memcpy(&values, from + at, sizeof values);
        store(reinterpret_cast<float*>(to + at), values, true);
      }
    });
    finish_stores();
    to += end, from += end, bytes -= end;
  }
  if (bytes) std::memcpy(to, from, bytes);
}

}  // namespace roundel
