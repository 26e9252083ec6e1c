// Kernels that write a shard's rows: their first values, and the optimizers' steps.
#include "cpu.h"
#include "embedding/arithmetic.h"
#include "embedding/kernels.h"

namespace roundel {
namespace {

constexpr int64_t kGrainFloats = 1 << 17;

ROUNDEL_VECTORISED void initialise_rows(Layout layout, int64_t rank, uint64_t seed, float bound,
                                        Matrix<float> shard, int64_t begin, int64_t end) {
  int64_t slot = std::upper_bound(layout.starts, layout.starts + layout.slots, begin) - layout.starts - 1;
  for (int64_t row = begin; row < end; ++row) {
    slot += row == layout.starts[slot + 1];
    const uint64_t own_seed = row_seed(seed, slot, (row - layout.starts[slot]) * layout.ranks + rank);
    float* values = shard[row];
#pragma omp simd
    for (int64_t c = 0; c < shard.dim; ++c) values[c] = first_value(own_seed, c, bound);
  }
}

// Both optimizers move a row against its gradient; they differ in `rate(i)`.
template <class Rate>
ROUNDEL_VECTORISED void descend_rows(Matrix<float> shard, const int64_t* rows, Matrix<const float> gradients,
                                     Rate rate, int64_t begin, int64_t end) {
  const int64_t ahead =
      rows_ahead(shard.dim) / 4;  // Ascending rows need less, and more crowds out the gradients.
  for (int64_t i = begin; i < end; ++i) {
    const int64_t later = rows[std::min(i + ahead, gradients.rows - 1)];
    prefetch_row(shard[later], shard.dim);
    const float step = rate(i, later);
    float* values = shard[rows[i]];
    const float* gradient = gradients[i];
#pragma omp simd
    for (int64_t c = 0; c < shard.dim; ++c) values[c] -= step * gradient[c];
  }
}

template <class Rate>
void descend(Matrix<float> shard, const int64_t* rows, Matrix<const float> gradients, int threads,
             Rate rate) {
  parallel_for(gradients.rows, kGrainFloats / shard.dim + 1, threads_for(gradients.rows * shard.dim, threads),
               [&](int64_t begin, int64_t end) { descend_rows(shard, rows, gradients, rate, begin, end); });
}

}  // namespace

void initialise(Layout layout, int64_t rank, uint64_t seed, float bound, Matrix<float> shard, int threads) {
  parallel_for(shard.rows, 8 * kGrainFloats / shard.dim + 1, threads, [&](int64_t begin, int64_t end) {
    initialise_rows(layout, rank, seed, bound, shard, begin, end);
  });
}

void step_sgd(Matrix<float> shard, const int64_t* rows, Matrix<const float> gradients, float scale, float lr,
              int threads) {
  descend(shard, rows, gradients, threads, [step = lr * scale](int64_t, int64_t) { return step; });
}

void step_rowwise_adagrad(Matrix<float> shard, float* accumulators, const int64_t* rows,
                          Matrix<const float> gradients, const float* squares, float scale, float lr,
                          float eps, int threads) {
  const float to_mean = scale / shard.dim;
  descend(shard, rows, gradients, threads, [=](int64_t i, int64_t later_row) {
    __builtin_prefetch(accumulators + later_row);
    return scale * rowwise_adagrad_rate(accumulators[rows[i]], squares[i] * scale * to_mean, lr, eps);
  });
}

}  // namespace roundel
