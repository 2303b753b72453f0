// The CPU operations that allocate their own results. For a single request, reading the batch's
// attributes and allocating through PyTorch's dispatcher would be much of the call.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/cpu_call.h"
#include "bindings/operations.h"
#include "bindings/results.h"
#include "cpu/operations.h"

namespace sl::bindings {

inline pybind11::object product(handle x, handle weight, handle bias, double alpha, double beta) {
  static const handle offsets = interned("offsets");
  static const handle indices = interned("indices");
  static const handle values = interned("values");
  static const handle shape = interned("shape");
  const dlpack::Tensor matrix = dlpack::borrow(weight);
  require(matrix.dimensions == 2, "weight", "be a matrix");
  auto sizes = x.attr(shape).cast<Sizes>();
  require(!sizes.empty(), "a batch", "have a dimension");
  sizes.back() = matrix.shape[1];
  pybind11::object out = new_result(weight, Arguments::type_of(matrix, "weight"), sizes);
  const pybind11::object parts[] = {x.attr(offsets), x.attr(indices), x.attr(values)};
  call_forward<CpuCall>(parts[0], parts[1], parts[2], weight, bias, out, alpha, beta);
  return out;
}

inline pybind11::object bias_gradient(handle upstream, double beta) {
  const CpuCall call;
  const Matrix view = call.read.real_input(upstream, "upstream");
  pybind11::object out = new_result(upstream, view.type, {view.width});
  const Array sums = call.read.array(out, "out", view.type, view.width);
  call.run([&](const auto& context) { cpu::bias_gradient(view, sums, beta, context); },
           view.bytes() + view.row_bytes());
  return out;
}

inline void bind_product(pybind11::module_& module) {
  module.def("product", product);
  module.def("bias_gradient", bias_gradient);
}

}  // namespace sl::bindings
