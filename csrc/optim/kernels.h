// The kernels for dense parameters. Each takes many tensors at once. Python's optim/kernels.py vouches for
// them.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "optim/adam.h"
#include "place.h"

namespace roundel {

struct Values {
  void* data;
  int64_t count;
};

// Unless `touched` is null, it says which rows to update.
struct Parameter {
  void* weights;
  int64_t count;
  const void* gradient;
  void *mean, *square;
  const bool* touched;
  int64_t row_length;
};

using Tally = std::array<double, 7>;  // The fields of Tally in optim/kernels.py.

#define ROUNDEL_DENSE_KERNELS                            \
  void adam(Place, Adam, const std::vector<Parameter>&); \
  void quantize(Place, Format, Dtype, const std::vector<Values>&);

namespace cpu {
ROUNDEL_DENSE_KERNELS

// Gives the sum of the squares of values held within `limit`, and the largest size among them before that.
// Neither depends on the threads or the instruction set.
std::pair<double, float> measure(Place, Dtype, const std::vector<Values>&, float limit);

// One for each run of the values.
std::vector<Tally> tally(Place, Dtype, Values, float smallest, float largest);
}  // namespace cpu

// device.inc is built twice: for GPUs, and with loops in place of launches.
namespace cuda {
ROUNDEL_DENSE_KERNELS
}
namespace simulated {
ROUNDEL_DENSE_KERNELS
}

}  // namespace roundel
