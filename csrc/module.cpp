// roundel._native. Tensors cross as addresses and sizes: no framework header is needed, and a call costs
// nanoseconds. The Python callers vouch for them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "collective/mesh.h"
#include "collective/pack.h"
#include "collective/pod.h"
#include "collective/products.h"

namespace nb = nanobind;
using namespace roundel;

namespace roundel {
void bind_embeddings(nb::module_& module);
void bind_optimizers(nb::module_& module);
}  // namespace roundel

namespace {

using Address = uintptr_t;
using RawSpans = std::vector<std::pair<Address, size_t>>;
using RawCopies = std::vector<std::tuple<Address, Address, int64_t>>;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Spans spans(const RawSpans& raw) {
  Spans result;
  result.reserve(raw.size());
  for (const auto& [address, bytes] : raw) result.push_back({at<char>(address), bytes});
  return result;
}

std::vector<Spans> spans(const std::vector<RawSpans>& raw) {
  std::vector<Spans> result;
  for (const RawSpans& each : raw) result.push_back(spans(each));
  return result;
}

std::vector<Copy> copies(const RawCopies& raw) {
  std::vector<Copy> result;
  for (const auto& [from, to, count] : raw) result.push_back({at<char>(from), at<char>(to), count});
  return result;
}

// None until every rank has posted; then their messages, or an empty list if all equal `message`.
nb::object collect(Window& window, const nb::bytes& message, double seconds) {
  const std::string_view mine(message.c_str(), message.size());
  std::vector<std::string> messages;
  bool complete;
  {
    nb::gil_scoped_release released;
    if ((complete = window.wait(seconds))) messages = collect_messages(window, mine);
  }
  if (!complete) return nb::none();
  nb::list result;
  for (const std::string& theirs : messages) result.append(nb::bytes(theirs.data(), theirs.size()));
  return result;
}

template <class Medium>
nb::class_<Medium> bind_transport(nb::class_<Medium> medium) {
  return medium
      .def(
          "allreduce",
          [](Medium& self, const RawSpans& sent, const RawSpans& received, Dtype dtype, Combine combine,
             double scale) { allreduce(self, spans(sent), spans(received), {dtype, combine, scale}); },
          NoGil())
      .def(
          "reducescatter",
          [](Medium& self, const std::vector<RawSpans>& sent, const RawSpans& received, Dtype dtype,
             Combine combine,
             double scale) { reducescatter(self, spans(sent), spans(received), {dtype, combine, scale}); },
          NoGil())
      .def(
          "allgather",
          [](Medium& self, const RawSpans& sent, const std::vector<RawSpans>& received) {
            allgather(self, spans(sent), spans(received));
          },
          NoGil())
      .def(
          "broadcast",
          [](Medium& self, const RawSpans& data, int root) { broadcast(self, spans(data), root); }, NoGil())
      .def(
          "alltoall",
          [](Medium& self, const RawSpans& sent, const RawSpans& received) {
            alltoall(self, spans(sent), spans(received));
          },
          NoGil());
}

void bind_collectives(nb::module_& module) {
  nb::exception<PeerLost>(module, "PeerLost", PyExc_RuntimeError);
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("int8", Dtype::int8)
      .value("uint8", Dtype::uint8)
      .value("int32", Dtype::int32)
      .value("int64", Dtype::int64);
  nb::enum_<Combine>(module, "Combine")
      .value("sum", Combine::sum)
      .value("min", Combine::min)
      .value("max", Combine::max)
      .value("product", Combine::product);
  module.def(
      "dot_products",
      [](Dtype dtype, Address a, Address b, const std::vector<int64_t>& bounds) {
        return dot_products(dtype, at<void>(a), at<void>(b), bounds);
      },
      NoGil());
  bind_transport(nb::class_<Window>(module, "Window"))
      .def(nb::init<int, int, std::vector<int>, size_t, double>())
      .def_static("file_bytes", &Window::file_bytes)
      .def("abandon", &Window::abandon)
      .def("post", [](Window& window,
                      const nb::bytes& message) { post_message(window, {message.c_str(), message.size()}); })
      .def("collect", &collect);
  bind_transport(nb::class_<Links>(module, "Links"))
      .def(nb::init<std::vector<int>, int, std::vector<int>, double>());
}

void bind_packing(nb::module_& module) {
  module.def(
      "convert",
      [](const RawCopies& raw, Dtype from, Dtype to, double scale) {
        convert(copies(raw), {from, to, scale});
      },
      NoGil());
  module.def(
      "copy_past_cache", [](const RawCopies& raw, int threads) { copy_past_cache(copies(raw), threads); },
      NoGil());
#ifdef ROUNDEL_CUDA
  module.def("cuda_usable", &cuda_usable);
  module.def(
      "convert_on_cuda",
      [](const RawCopies& raw, Dtype from, Dtype to, double scale, int device, Address stream) {
        convert_on_cuda(copies(raw), {from, to, scale}, device, stream);
      },
      NoGil());
#else
  module.def("cuda_usable", [](int) { return false; });
#endif
}

}  // namespace

NB_MODULE(_native, module) {
  // The engine's thread may still hold a Window when the interpreter exits.
  nb::set_leak_warnings(false);
  bind_collectives(module);
  bind_packing(module);
  bind_embeddings(module);
  bind_optimizers(module);
}
