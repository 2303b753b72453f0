// Tensors on the CPU's pool of memory: large gradients, and the copies that a gradient keeps.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <memory>
#include <string_view>

#include "bindings/cpu_call.h"
#include "bindings/product.h"
#include "core/arithmetic.h"
#include "cpu/base/memory.h"
#include "cpu/copy.h"

namespace sl::bindings {

struct Pooled {
  pybind11::object tensor;
  void* data;
};

// An unwritten tensor with the type and the shape of `like`. As a vector, it has its one row.
inline Pooled new_pooled(const Matrix& like, bool is_vector) {
  struct Owner {
    cpu::Block block;
    std::array<int64_t, 2> shape, strides;
    dlpack::Managed managed;
  };
  auto* owner = new Owner{cpu::Block(like.bytes()), {like.rows, like.width}, {like.width, 1}, {}};
  uint8_t code = is_real(like.type) ? dlpack::kFloat : dlpack::kInt;
  if (like.type == Type::kBFloat16) code = dlpack::kBrainFloat;
  const int first = is_vector ? 1 : 0;
  void* const data = owner->block.data();
  owner->managed = {
      .major_version = 1,
      .minor_version = 0,
      .owner = owner,
      .release = [](dlpack::Managed* self) { delete static_cast<Owner*>(self->owner); },
      .flags = 0,
      .tensor = {data,
                 {dlpack::kCpu, 0},
                 2 - first,
                 code,
                 static_cast<uint8_t>(8 * size_of(like.type)),
                 1,
                 &owner->shape[first],
                 &owner->strides[first],
                 0}};
  void* object = nullptr;
  if (dlpack::torch_exchange->adopt(&owner->managed, &object) != 0)
    throw pybind11::error_already_set();
  return {pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(object)), data};
}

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
    Pooled room = new_pooled({nullptr, part.type, 1, part.size}, true);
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
  const Pooled copy = new_pooled(source, false);
  call.run([&](const auto& context) { cpu::copy(source, copy.data, context); }, source.bytes());
  return copy.tensor;
}

// An unwritten matrix. A training loop frees and needs one on every step, so large ones are reused.
inline pybind11::object new_gradient(handle like, const pybind11::tuple& shape, bool /*is_dense*/) {
  constexpr int64_t kReusedFrom = 256 << 10;
  const auto rows = shape[0].cast<int64_t>();
  const auto width = shape[1].cast<int64_t>();
  const Type type = Arguments::type_of(dlpack::borrow(like), "like");
  require(in_range(rows, kMaxExtent + 1) && width >= 0, "rows and width", "be sizes");
  if (width > (int64_t{1} << 58) / std::max<int64_t>(rows, 1)) throw std::bad_alloc();
  const Matrix form{nullptr, type, rows, width};
  return form.bytes() < kReusedFrom ? new_result(like, shape, width)
                                    : new_pooled(form, false).tensor;
}

inline void bind_pooled(pybind11::module_& module) {
  module.def("checked_copies", checked_copies);
  module.def("copy_as_matrix", copy_as_matrix);
  module.def("new_gradient", new_gradient);
}

}  // namespace sl::bindings
