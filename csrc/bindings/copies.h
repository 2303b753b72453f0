// The copies that a gradient keeps.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string_view>

#include "bindings/cpu_call.h"
#include "bindings/results.h"
#include "cpu/copy.h"
#include "cpu/operations.h"

namespace sl::bindings {

// The elements of a tensor or of a NumPy array, for as long as this lives.
class Vector {
 public:
  Vector(const Arguments& read, handle object, const char* name) {
    if (dlpack::is_tensor(object)) {
      const Matrix view = read.input(object, name);
      require(dlpack::borrow(object).dimensions == 1, name, "be a vector");
      elements = {view.data, view.type, view.width};
      return;
    }
    if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0)
      throw pybind11::error_already_set();
    held_.reset(&buffer_);
    const std::string_view format = buffer_.format;
    const bool is_integer = format == "i" || format == "l" || format == "q";
    const bool is_wide = buffer_.itemsize == 8;
    require(buffer_.ndim == 1 && (is_integer || format == "f" || format == "d") &&
                (is_wide || buffer_.itemsize == 4),
            name, "be a vector of a type that the kernels take");
    const Type real = is_wide ? Type::kFloat64 : Type::kFloat32;
    const Type integer = is_wide ? Type::kInt64 : Type::kInt32;
    elements = {buffer_.buf, is_integer ? integer : real, buffer_.shape[0]};
  }

  Array elements{};

 private:
  Py_buffer buffer_{};
  std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held_{nullptr, PyBuffer_Release};
};

// What is checked is the copies, which nothing else can change.
inline pybind11::tuple checked_copies(handle offsets, handle indices, handle values, int64_t rows,
                                      int64_t features) {
  const CpuCall call;
  const Vector parts[] = {{call.read, offsets, "offsets"},
                          {call.read, indices, "indices"},
                          {call.read, values, "values"}};
  const Batch x{parts[0].elements, parts[1].elements, parts[2].elements, features};
  require(is_index(x.offsets.type) && is_index(x.indices.type), "offsets and indices",
          "be int32 or int64");
  require_extents(x);
  require(x.rows() == rows && x.values.size == x.nnz(), "the arrays", "fit");
  Batch copy = x;
  const auto give_room = [](Array& part) {
    Pooled room = new_pooled({part.type, {part.size}});
    part.data = room.data;
    return std::move(room.tensor);
  };
  pybind11::tuple tensors = pybind11::make_tuple(give_room(copy.offsets), give_room(copy.indices),
                                                 give_room(copy.values));
  call.run([&](const auto& context) { cpu::copy_and_validate(x, copy, context); },
           8 * (x.nnz() + rows));
  return tensors;
}

// As a matrix, whatever its dimensions.
inline pybind11::object copy_as_matrix(handle tensor) {
  const CpuCall call;
  const Matrix source = call.read.real_input(tensor, "tensor");
  const Pooled copy = new_pooled({source.type, {source.rows, source.width}});
  call.run([&](const auto& context) { cpu::copy(source, copy.data, context); }, source.bytes());
  return copy.tensor;
}

// The results of copy_as_matrix and bias_gradient.
inline pybind11::tuple copy_and_sum(handle upstream, double beta) {
  const CpuCall call;
  const Matrix source = call.read.real_input(upstream, "upstream");
  const Pooled copy = new_pooled({source.type, {source.rows, source.width}});
  const pybind11::object out = new_result({source.type, {source.width}});
  const Array sums = call.read.array(out, "out", source.type, source.width);
  call.run([&](const auto& context) { cpu::bias_gradient(source, sums, beta, context, copy.data); },
           source.bytes() + source.row_bytes());
  return pybind11::make_tuple(copy.tensor, out);
}

inline pybind11::object copy_as_vector(handle tensor) {
  const CpuCall call;
  const Matrix source = call.read.input(tensor, "tensor");
  pybind11::object copy = new_result({source.type, {source.rows * source.width}});
  void* const target = call.read.matrix(copy, "copy").data;
  call.run([&](const auto& context) { cpu::copy(source, target, context); }, source.bytes());
  return copy;
}

inline void bind_copies(pybind11::module_& module) {
  module.def("checked_copies", checked_copies);
  module.def("copy_as_matrix", copy_as_matrix);
  module.def("copy_and_sum", copy_and_sum);
  module.def("copy_as_vector", copy_as_vector);
}

}  // namespace sl::bindings
