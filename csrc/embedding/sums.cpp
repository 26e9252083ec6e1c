// Sums of scattered rows: the lookup's bags, and the gradients of equal keys.
#include <numeric>
#include <vector>

#include "cpu.h"
#include "embedding/arithmetic.h"
#include "embedding/kernels.h"

namespace roundel {
namespace {

constexpr int64_t kGrainFloats = 1 << 17;
constexpr int64_t kCacheFloats = 6 << 20;  // A larger output would only push the table out of the cache.

// The rows of `source` that make up each output row: members first(i) to first(i + 1).
template <bool kOneKeyPerBag>
struct Bags {
  static constexpr bool kPadded = true;
  const int64_t* index;
  int64_t bag;

  ROUNDEL_INLINE int64_t first(int64_t out_row) const { return kOneKeyPerBag ? out_row : out_row * bag; }
  ROUNDEL_INLINE int64_t row(int64_t member) const { return index[member]; }
};

template <bool kOneKeyPerBag>
struct Groups {
  static constexpr bool kPadded = false;
  const int32_t *offsets, *positions;
  uint32_t bag;

  ROUNDEL_INLINE int64_t first(int64_t out_row) const { return offsets[out_row]; }
  ROUNDEL_INLINE int64_t row(int64_t member) const {
    return kOneKeyPerBag ? positions[member] : static_cast<uint32_t>(positions[member]) / bag;
  }
};

struct Task {
  Matrix<const float> source;
  Matrix<float> out;
  float scale;
  float* squares;  // Groups only.
  bool past_cache;
  int64_t ahead;
};

// Sums `Width` columns of one output row in registers, and returns the sum of their squares.
template <int Width, class Members>
ROUNDEL_INLINE float sum_columns(const Task& task, int64_t dim, Members members, int64_t out_row,
                                 int64_t column, int64_t last_member) {
  float sums[Width] = {};
  for (int64_t member = members.first(out_row), end = members.first(out_row + 1); member < end; ++member) {
    if (column == 0)
      prefetch_row(task.source.data + members.row(std::min(member + task.ahead, last_member)) * dim, dim);
    const int64_t row = members.row(member);
    if (Members::kPadded && row == kPadding) continue;
    const float* values = task.source.data + row * dim + column;
#pragma omp simd
    for (int c = 0; c < Width; ++c) sums[c] += values[c];
  }
  if constexpr (!Members::kPadded)
#pragma omp simd
    for (int c = 0; c < Width; ++c) sums[c] *= task.scale;
  store<Width>(task.out.data + out_row * dim + column, sums, task.past_cache);
  if constexpr (Members::kPadded) return 0;

  // Halving keeps the order of additions the same under every instruction set.
#pragma omp simd
  for (int c = 0; c < Width; ++c) sums[c] *= sums[c];
#pragma GCC unroll 8
  for (int half = Width / 2; half > 0; half /= 2)
#pragma omp simd
    for (int c = 0; c < half; ++c) sums[c] += sums[c + half];
  return sums[0];
}

template <int Width, class Members>
ROUNDEL_INLINE float sum_row(const Task& task, int64_t dim, Members members, int64_t out_row, int64_t column,
                             int64_t last_member) {
  float squares = 0;
  for (; column + Width <= dim; column += Width)
    squares += sum_columns<Width>(task, dim, members, out_row, column, last_member);
  if constexpr (Width > 1)
    if (column < dim) squares += sum_row<Width / 2>(task, dim, members, out_row, column, last_member);
  return squares;
}

template <class Members>
ROUNDEL_INLINE double sum_rows_of(const Task task, int64_t dim, Members members, int64_t begin, int64_t end) {
  const int64_t last_member = members.first(task.out.rows) - 1;
  double total = 0;
  for (int64_t out_row = begin; out_row < end; ++out_row) {
    const float squares = sum_row<64>(task, dim, members, out_row, 0, last_member);
    if constexpr (!Members::kPadded) total += task.squares[out_row] = squares;
  }
  if (task.past_cache) finish_stores();
  return total;
}

template <class Members>
ROUNDEL_VECTORISED double sum_rows(const Task task, Members members, int64_t begin, int64_t end) {
  switch (task.out.dim) {  // With the width known, the loops over columns vanish.
    case 16:
      return sum_rows_of(task, 16, members, begin, end);
    case 32:
      return sum_rows_of(task, 32, members, begin, end);
    case 64:
      return sum_rows_of(task, 64, members, begin, end);
    case 128:
      return sum_rows_of(task, 128, members, begin, end);
    default:
      return sum_rows_of(task, task.out.dim, members, begin, end);
  }
}

template <class Members>
double sum_all(Matrix<const float> source, Members members, float scale, Matrix<float> out, float* squares,
               int threads) {
  const bool aligned = out.dim % 4 == 0 && reinterpret_cast<uintptr_t>(out.data) % 16 == 0;
  const Task task{
      source, out, scale, squares, aligned && out.rows * out.dim > kCacheFloats, rows_ahead(out.dim)};
  const int64_t grain = kGrainFloats / out.dim + 1;
  std::vector<double> totals(out.rows / grain + 1);
  parallel_for(
      out.rows, grain, threads_for(members.first(out.rows) * out.dim, threads),
      [&](int64_t begin, int64_t end) { totals[begin / grain] = sum_rows(task, members, begin, end); });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

}  // namespace

void sum_bags(Matrix<const float> source, const int64_t* index, int64_t bag, Matrix<float> out, int threads) {
  if (bag == 1)
    sum_all(source, Bags<true>{index, 1}, 1, out, nullptr, threads);
  else
    sum_all(source, Bags<false>{index, bag}, 1, out, nullptr, threads);
}

double sum_groups(Matrix<const float> source, const int32_t* offsets, const int32_t* positions, int64_t bag,
                  float scale, Matrix<float> out, float* squares, int threads) {
  if (bag == 1) return sum_all(source, Groups<true>{offsets, positions, 1}, scale, out, squares, threads);
  return sum_all(source, Groups<false>{offsets, positions, static_cast<uint32_t>(bag)}, scale, out, squares,
                 threads);
}

}  // namespace roundel
