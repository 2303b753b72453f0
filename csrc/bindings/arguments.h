// Turns Python tensors into checked views. Python has already given users the friendly errors;
// these checks are what memory safety rests on.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "bindings/dlpack.h"
#include "core/limits.h"
#include "core/operations.h"

namespace sl::bindings {

using pybind11::handle;

inline void require(bool condition, const char* subject, const char* requirement) {
  if (!condition) throw pybind11::value_error(std::string(subject) + " must " + requirement);
}

inline void require_extents(const Batch& x) {
  require(x.rows() >= 0, "offsets", "not be empty");
  require(x.features >= 0 && x.features <= kMaxExtent && x.rows() <= kMaxExtent &&
              x.nnz() <= kMaxExtent,
          "features, rows and stored entries", "each be at most 2^31 - 1");
}

// A name that is found without comparing its letters. It is never freed, so it may be a static.
inline handle interned(const char* name) {
  PyObject* const string = PyUnicode_InternFromString(name);
  if (string == nullptr) throw pybind11::error_already_set();
  return string;
}

// DLPack does not tell.
inline bool is_negated(handle tensor) {
  static const handle name = interned("is_neg");
  PyObject* const answer = PyObject_CallMethodNoArgs(tensor.ptr(), name.ptr());
  if (answer == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(answer).ptr() == Py_True;
}

inline Matrix require_real(const Matrix& view, const char* name) {
  require(is_real(view.type), name, "be of a floating-point type");
  return view;
}

inline Matrix require_form(const Matrix& view, const char* name, Type type, int64_t rows,
                           int64_t width) {
  require(view.type == type, name, "have the type of the other tensors");
  require(view.rows == rows && view.width == width, name, "have a shape that fits the others");
  return view;
}

// Reads the arguments of one call, which must all be on one device.
class Arguments {
 public:
  explicit Arguments(dlpack::Device device = {dlpack::kCpu, 0}) : device_(device) {}

  // All dimensions but the last count as rows.
  Matrix matrix(handle object, const char* name) const {
    return view_of(dlpack::borrow(object), name);
  }

  Matrix real_matrix(handle object, const char* name) const {
    return require_real(matrix(object, name), name);
  }

  Matrix matrix(handle object, const char* name, Type type, int64_t rows, int64_t width) const {
    return require_form(matrix(object, name), name, type, rows, width);
  }

  // One that a kernel only reads. If it is strided, negated or misaligned, this keeps a copy.
  Matrix input(handle object, const char* name) const {
    if (!dlpack::is_tensor(object) || !is_negated(object)) {
      const dlpack::Tensor tensor = dlpack::borrow(object);
      if (is_contiguous(tensor) && is_aligned(tensor)) return view_of(tensor, name);
    }
    const pybind11::object in_order = pybind11::module_::import("torch").attr("contiguous_format");
    const auto copy = object.attr("clone")(pybind11::arg("memory_format") = in_order);
    return matrix(copies_.emplace_back(copy), name);
  }

  Matrix real_input(handle object, const char* name) const {
    return require_real(input(object, name), name);
  }

  Matrix input(handle object, const char* name, Type type, int64_t rows, int64_t width) const {
    return require_form(input(object, name), name, type, rows, width);
  }

  Array array(handle object, const char* name, Type type, int64_t size) const {
    return {matrix(object, name, type, 1, size).data, type, size};
  }

  // A batch with no values.
  Batch structure(handle offsets, handle indices, int64_t features) const {
    const Batch x{index_array(offsets, "offsets"), index_array(indices, "indices"), {}, features};
    require_extents(x);
    return x;
  }

  Batch batch(handle offsets, handle indices, handle values, int64_t features, Type type) const {
    Batch x = structure(offsets, indices, features);
    x.values = {input(values, "values", type, 1, x.nnz()).data, type, x.nnz()};
    return x;
  }

  RowSparse row_sparse(handle row_ids, handle values, Type type, int64_t count,
                       int64_t width) const {
    return {array(row_ids, "row_ids", Type::kInt64, count),
            matrix(values, "values", type, count, width)};
  }

  Array index_array(handle object, const char* name) const {
    const Matrix view = matrix(object, name);
    require(is_index(view.type) && view.rows == 1, name, "be a vector of int32 or int64");
    return {view.data, view.type, view.width};
  }

  bool is_on_device(dlpack::Device device) const {
    if (device_.kind == dlpack::kCpu) {
      return device.kind == dlpack::kCpu || device.kind == dlpack::kPinnedHost;
    }
    return device.kind == device_.kind && device.index == device_.index;
  }

  static bool is_contiguous(const dlpack::Tensor& tensor) {
    int64_t stride = 1;
    for (int i = tensor.dimensions - 1; i >= 0 && tensor.strides != nullptr; --i) {
      if (tensor.shape[i] != 1 && tensor.strides[i] != stride) return false;
      stride *= tensor.shape[i];
    }
    return true;
  }

  static Type type_of(const dlpack::Tensor& tensor, const char* name) {
    const auto is = [&](uint8_t code, uint8_t bits) {
      return tensor.type_code == code && tensor.type_bits == bits && tensor.type_lanes == 1;
    };
    if (is(dlpack::kFloat, 32)) return Type::kFloat32;
    if (is(dlpack::kInt, 32)) return Type::kInt32;
    if (is(dlpack::kInt, 64)) return Type::kInt64;
    if (is(dlpack::kFloat, 64)) return Type::kFloat64;
    if (is(dlpack::kFloat, 16)) return Type::kFloat16;
    if (is(dlpack::kBrainFloat, 16)) return Type::kBFloat16;
    if (is(dlpack::kInt, 8)) return Type::kInt8;
    throw pybind11::type_error(std::string(name) + " has a type that no kernel takes");
  }

 private:
  static bool is_aligned(const dlpack::Tensor& tensor) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
    return (address & ((tensor.type_bits + 7U) / 8 - 1)) == 0;
  }

  Matrix view_of(const dlpack::Tensor& tensor, const char* name) const {
    require(is_on_device(tensor.device), name, "be on the same device as the other tensors");
    require(tensor.dimensions > 0, name, "have a dimension");
    const int last = tensor.dimensions - 1;
    Matrix view{nullptr, type_of(tensor, name), 1, tensor.shape[last]};
    for (int i = 0; i < last; ++i) view.rows *= tensor.shape[i];
    if (view.rows == 0 || view.width == 0) return view;

    require(is_contiguous(tensor), name, "be contiguous");
    require(tensor.data != nullptr, name, "have storage");
    view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    require(is_aligned(tensor), name, "be aligned");
    return view;
  }

  dlpack::Device device_;
  mutable std::vector<pybind11::object> copies_;
};

}  // namespace sl::bindings
