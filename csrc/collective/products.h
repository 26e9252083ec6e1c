// What Adasum needs to know of two vectors.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "dtype.h"

namespace roundel {

// For each run between two `bounds`, the dot products a.a, a.b and b.b, taken in double.
std::vector<std::array<double, 3>> dot_products(Dtype dtype, const void* a, const void* b,
                                                const std::vector<int64_t>& bounds);

}  // namespace roundel
