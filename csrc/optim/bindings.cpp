#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include "optim/kernels.h"
#include "raw.h"

namespace roundel {

// clang-format off
template <> struct Raw<Values> : RawStruct<Values, void*, int64_t> {};
template <> struct Raw<Parameter> : RawStruct<Parameter, void*, int64_t, void*, void*, void*, bool*, int64_t> {};
template <> struct Raw<Format> : RawStruct<Format, int32_t, int32_t, float, float, bool, uint64_t> {};
template <> struct Raw<Adam> : RawStruct<Adam, float, float, float, float, float, float, float, uint64_t, Dtype, Dtype, Dtype> {};
// clang-format on

#define ROUNDEL_BIND(space)                         \
  nb::module_ space = module.def_submodule(#space); \
  bind(space, "adam", space::adam);                 \
  bind(space, "quantize", space::quantize)

void bind_optimizers(nb::module_& module) {
  ROUNDEL_BIND(cpu);
  bind(cpu, "measure", cpu::measure);
  bind(cpu, "tally", cpu::tally);
  ROUNDEL_BIND(simulated);
#ifdef ROUNDEL_CUDA
  ROUNDEL_BIND(cuda);
#endif
}

}  // namespace roundel
