// The CPU operations that allocate their own results. For a single request, reading the batch's
// attributes and allocating through PyTorch's dispatcher would be much of the call.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

#include "bindings/cpu_call.h"
#include "bindings/operations.h"
#include "cpu/operations.h"

namespace sl::bindings {

// Set by use_allocator(). It takes the sizes, the strides and the dtype, and is never freed.
inline handle empty_strided;

inline void use_allocator(pybind11::function function) { empty_strided = function.release(); }

// Unwritten and contiguous, of the type of `like`. It has the shape `rows`, but for the last size.
inline pybind11::object new_result(handle like, const tuple& rows, int64_t width) {
  static const handle dtype = interned("dtype");
  require(empty_strided && !rows.empty(), "a result", "have an allocator and a dimension");
  tuple sizes(rows.size());
  tuple strides(rows.size());
  uint64_t stride = 1;  // PyTorch refuses sizes that make it overflow
  for (size_t i = rows.size(); i-- > 0;) {
    const int64_t size = i + 1 == rows.size() ? width : rows[i].cast<int64_t>();
    sizes[i] = size;
    strides[i] = stride;
    stride *= std::max<int64_t>(size, 1);
  }
  return empty_strided(sizes, strides, like.attr(dtype));
}

inline pybind11::object product(handle x, handle weight, handle bias, double alpha, double beta) {
  static const handle offsets = interned("offsets");
  static const handle indices = interned("indices");
  static const handle values = interned("values");
  static const handle shape = interned("shape");
  const dlpack::Tensor matrix = dlpack::borrow(weight);
  require(matrix.dimensions == 2, "weight", "be a matrix");
  pybind11::object out = new_result(weight, x.attr(shape), matrix.shape[1]);
  const pybind11::object parts[] = {x.attr(offsets), x.attr(indices), x.attr(values)};
  call_forward<CpuCall>(parts[0], parts[1], parts[2], weight, bias, out, alpha, beta);
  return out;
}

inline pybind11::object bias_gradient(handle upstream, double beta) {
  const CpuCall call;
  const Matrix view = call.read.real_input(upstream, "upstream");
  pybind11::object out = new_result(upstream, pybind11::make_tuple(0), view.width);
  const Array sums = call.read.array(out, "out", view.type, view.width);
  call.run([&](const auto& context) { cpu::bias_gradient(view, sums, beta, context); },
           view.bytes() + view.row_bytes());
  return out;
}

inline void bind_product(pybind11::module_& module) {
  module.def("use_allocator", use_allocator);
  module.def("product", product);
  module.def("bias_gradient", bias_gradient);
}

}  // namespace sl::bindings
