// Elementwise reduction of several ranks' values.
#pragma once

#include <cstddef>

namespace roundel {

enum class Dtype { float32, float64, float16, bfloat16, int8, uint8, int32, int64 };
enum class Combine { sum, min, max, product };

// out[i] = scale * (inputs[0][i] op inputs[1][i] op ...), always from left to right, so that every rank gets
// the same bits. 16-bit floats are combined in float. Integers ignore `scale`. Takes two inputs or more.
void reduce(Dtype dtype, Combine combine, const char* const* inputs, int input_count, size_t bytes,
            double scale, char* out);

}  // namespace roundel
