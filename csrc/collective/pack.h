// Gathers tensors of floats into one flat buffer, or scatters it back, scaling and casting in the same pass.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "dtype.h"
#include "half.h"

namespace roundel {

struct Copy {
  const void* from;
  void* to;
  int64_t count;
};

struct Conversion {
  Dtype from, to;
  double scale;
};

void convert(const std::vector<Copy>& copies, Conversion conversion);

// Counts are of bytes. It is for what will not be read soon.
void copy_past_cache(const std::vector<Copy>& copies, int threads);

// These exist only in a build with CUDA. The work is queued on `stream`, and the host does not wait.
bool cuda_usable(int device);
void convert_on_cuda(const std::vector<Copy>& copies, Conversion conversion, int device, uintptr_t stream);

template <class From, class To>
using Wide = std::conditional_t<sizeof(From) == 8 || sizeof(To) == 8, double, float>;

template <class To, class From>
ROUNDEL_INLINE To converted(From value, Wide<From, To> scale) {
  // The 16-bit types convert to and from float alone.
  const auto scaled = Wide<From, From>(value) * scale;
  return To(Wide<To, To>(scaled));
}

// Calls `visit` with a null pointer to the dtype's type.
template <class Visit>
void with_float(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::float32:
      return visit(static_cast<float*>(nullptr));
    case Dtype::float64:
      return visit(static_cast<double*>(nullptr));
    case Dtype::float16:
      return visit(static_cast<Float16*>(nullptr));
    case Dtype::bfloat16:
      return visit(static_cast<BFloat16*>(nullptr));
    default:
      throw std::invalid_argument("only floats are scaled and cast");
  }
}

template <class Visit>
void with_floats(Conversion conversion, Visit visit) {
  with_float(conversion.from,
             [&](auto* from) { with_float(conversion.to, [&](auto* to) { visit(from, to); }); });
}

}  // namespace roundel
