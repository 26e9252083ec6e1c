// The CPU kernels of a sharded table.
//
// A row's *address* is owner * capacity + its position in the owner's shard. Key k of a slot belongs to rank
// k % ranks, at position starts[slot] + k / ranks. Sorting addresses therefore groups them by owner.
#pragma once

#include <cstdint>

namespace roundel {

struct Layout {
  const int64_t* rows;    // Per slot.
  const int64_t* starts;  // Per slot, and then the capacity of a shard.
  int64_t slots, ranks;

  int64_t capacity() const { return starts[slots]; }
};

template <class T>
struct Matrix {
  T* data;
  int64_t rows, dim;

  T* operator[](int64_t row) const { return data + row * dim; }
};

// Turns keys [batch, slots, bag] into addresses, keeping padding. Returns the position of the first key that
// is outside its slot, or -1.
int64_t locate(Layout layout, const int64_t* keys, int64_t batch, int64_t bag, int64_t* addresses,
               int threads);

// Finds the distinct addresses, which are below `bound`, in ascending order. Number g stood at
// positions[offsets[g]..offsets[g + 1]), ascending. Padding is left out. Returns how many there are.
// `scratch` holds 2 * count values. An address and a position must fit in 63 bits together.
int64_t group(const int64_t* addresses, int64_t count, int64_t bound, int64_t* distinct, int32_t* offsets,
              int32_t* positions, uint64_t* scratch, int threads);

// index[position] = the number of the position's group, or padding.
void number_positions(const int32_t* offsets, const int32_t* positions, int64_t groups, int64_t* index,
                      int64_t count);

// out[i] = the sum of source[index[i, 0..bag)], skipping padding.
void sum_bags(Matrix<const float> source, const int64_t* index, int64_t bag, Matrix<float> out, int threads);

// out[g] = scale * the sum of source[position / bag] over group g. Gives each row's sum of squares, and
// returns their total.
double sum_groups(Matrix<const float> source, const int32_t* offsets, const int32_t* positions, int64_t bag,
                  float scale, Matrix<float> out, float* squares, int threads);

void initialise(Layout layout, int64_t rank, uint64_t seed, float bound, Matrix<float> shard, int threads);

// Updates shard[rows[i]] by scale * gradients[i]. The rows are distinct.
void step_sgd(Matrix<float> shard, const int64_t* rows, Matrix<const float> gradients, float scale, float lr,
              int threads);
void step_rowwise_adagrad(Matrix<float> shard, float* accumulators, const int64_t* rows,
                          Matrix<const float> gradients, const float* squares, float scale, float lr,
                          float eps, int threads);

}  // namespace roundel
