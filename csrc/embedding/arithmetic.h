// The arithmetic of an embedding table, apart from any loop over memory, so that every back end can share it.
#pragma once

#include <cmath>
#include <cstdint>

namespace roundel {

constexpr int64_t kPadding = -1;

inline uint64_t scramble(uint64_t x) {  // SplitMix64's output function.
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A row's first values depend on seed, slot and key alone, never on which rank holds it.
inline uint64_t row_seed(uint64_t seed, uint64_t slot, uint64_t key) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  return scramble(scramble(scramble(seed + kOdd) + slot * kOdd) + key * kOdd);
}

// Uniform in [-bound, bound). 32-bit arithmetic, so that it vectorises over the columns.
inline float first_value(uint64_t row_seed, uint32_t column, float bound) {
  uint32_t x = static_cast<uint32_t>(row_seed) + column * 0x9e3779b9;
  x = (x ^ x >> 16) * 0x85ebca6b;
  x ^= static_cast<uint32_t>(row_seed >> 32);
  x = (x ^ x >> 13) * 0xc2b2ae35;
  x = (x ^ x >> 16) * 0x85ebca6b;
  return (static_cast<int32_t>(x) >> 8) * 0x1p-23f * bound;
}

// Adds a row's mean squared gradient to its accumulator, and gives the row's learning rate.
inline float rowwise_adagrad_rate(float& accumulator, float mean_square, float lr, float eps) {
  accumulator += mean_square;
  return lr / (std::sqrt(accumulator) + eps);
}

}  // namespace roundel
