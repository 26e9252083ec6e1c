#include "collective/pack.h"

#include "collective/copy.h"
#include "half_runs.h"

namespace roundel {
namespace {

template <class From, class To>
ROUNDEL_VECTORISED void convert_one(const From* from, To* to, int64_t count, Wide<From, To> scale) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = converted<To>(from[i], scale);
}

void convert_one(const float* from, Float16* to, int64_t count, float scale) {
  narrow(from, to, count, scale);
}

void convert_one(const Float16* from, float* to, int64_t count, float scale) {
  for (int64_t at = 0, block = 2048; at < count; at += block) {
    widen(from + at, to + at, std::min(block, count - at));
    if (scale != 1) convert_one<float, float>(to + at, to + at, std::min(block, count - at), scale);
  }
}

}  // namespace

void convert(const std::vector<Copy>& copies, Conversion conversion) {
  with_floats(conversion, [&](auto* from, auto* to) {
    for (const Copy& copy : copies)
      convert_one(static_cast<const std::remove_pointer_t<decltype(from)>*>(copy.from),
                  static_cast<decltype(to)>(copy.to), copy.count, conversion.scale);
  });
}

void copy_past_cache(const std::vector<Copy>& copies, int threads) {
  constexpr int64_t kRun = 1 << 20;
  for (const Copy& copy : copies)
    parallel_for(copy.count, kRun, threads, [&](int64_t begin, int64_t end) {
      copy_bytes(static_cast<char*>(copy.to) + begin, static_cast<const char*>(copy.from) + begin,
                 end - begin, true);
    });
}

}  // namespace roundel
