#include "collective/products.h"

#include "collective/pack.h"
#include "cpu.h"

namespace roundel {
namespace {

// Each lane has its own sums, so every instruction set adds in the same order.
template <class Stored>
ROUNDEL_VECTORISED std::array<double, 3> products_of(const Stored* a, const Stored* b, int64_t count) {
  constexpr int kLanes = 16;
  double aa[kLanes] = {}, ab[kLanes] = {}, bb[kLanes] = {};
  const auto add = [&](int64_t at, int lanes) __attribute__((always_inline)) {
#pragma omp simd
    for (int lane = 0; lane < lanes; ++lane) {
      const double x = Wide<Stored, Stored>(a[at + lane]), y = Wide<Stored, Stored>(b[at + lane]);
      aa[lane] += x * x, ab[lane] += x * y, bb[lane] += y * y;
    }
  };
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t at = 0; at < whole; at += kLanes) add(at, kLanes);
  add(whole, count - whole);
  std::array<double, 3> sums{};
  for (int lane = 0; lane < kLanes; ++lane) sums[0] += aa[lane], sums[1] += ab[lane], sums[2] += bb[lane];
  return sums;
}

}  // namespace

std::vector<std::array<double, 3>> dot_products(Dtype dtype, const void* a, const void* b,
                                                const std::vector<int64_t>& bounds) {
  std::vector<std::array<double, 3>> found;
  with_float(dtype, [&](auto* stored) {
    using Values = const std::remove_pointer_t<decltype(stored)>*;
    for (size_t run = 1; run < bounds.size(); ++run) {
      const int64_t begin = bounds[run - 1];
      found.push_back(
          products_of(static_cast<Values>(a) + begin, static_cast<Values>(b) + begin, bounds[run] - begin));
    }
  });
  return found;
}

}  // namespace roundel
