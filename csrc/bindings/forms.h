// Questions about the forms of several tensors at once. In Python each attribute is a call into
// PyTorch, and between two steps of training that code has left the processor's caches.
//
// These take tensors of any device, and run none of their Python.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "bindings/arguments.h"

namespace sl::bindings {

// Equal for the same objects, of the same class, on the same memory and in the same form. Anything
// but a tensor with memory counts by its identity.
inline pybind11::bytes fingerprint(const pybind11::tuple& objects) {
  std::vector<uint64_t> words;
  words.reserve(10 * objects.size());
  const auto add = [&](auto... parts) { (words.push_back(static_cast<uint64_t>(parts)), ...); };
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  for (const handle object : objects) {
    add(address(object.ptr()), address(Py_TYPE(object.ptr())));
    const auto tensor = dlpack::try_borrow(object);
    if (!tensor) continue;
    add(address(tensor->data) + tensor->byte_offset, tensor->device.kind, tensor->device.index,
        tensor->type_code << 8 | tensor->type_bits);
    for (int i = 0; i < tensor->dimensions; ++i)
      add(tensor->shape[i], tensor->strides != nullptr ? tensor->strides[i] : 0);
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint64_t)};
}

// The device of a SparseBatch, a weight and a bias or None, if the kernels take them and the two
// factors as they are. If not, or if `x` is None, Python says what is wrong or puts it right.
inline std::optional<dlpack::Device> device_if_fit(handle x, handle weight, handle bias,
                                                   handle alpha, handle beta) {
  static const handle values = interned("values");
  static const handle shape = interned("shape");
  const auto is_number = [](handle factor) {
    return PyLong_CheckExact(factor.ptr()) || PyFloat_CheckExact(factor.ptr());
  };
  if (x.is_none() || !is_number(alpha) || !is_number(beta) || PyObject_Not(beta.ptr()) != 0)
    return {};
  const auto view_of = [](handle object) {
    return dlpack::is_ordinary(object) ? dlpack::try_borrow(object) : std::nullopt;
  };
  const auto matrix = view_of(weight);
  const pybind11::tuple sizes = getattr(x, shape);
  if (!matrix || matrix->dimensions != 2 || sizes.empty()) return {};
  const bool is_real =
      matrix->type_code == dlpack::kFloat || matrix->type_code == dlpack::kBrainFloat;
  const auto is_like_weight = [&](const std::optional<dlpack::Tensor>& vector) {
    return vector && vector->dimensions == 1 && vector->device == matrix->device &&
           vector->type_code == matrix->type_code && vector->type_bits == matrix->type_bits;
  };
  if (!is_real || !is_like_weight(view_of(getattr(x, values)))) return {};
  const handle features = PyTuple_GET_ITEM(sizes.ptr(), sizes.size() - 1);
  if (!PyLong_CheckExact(features.ptr()) || features.cast<int64_t>() != matrix->shape[0]) return {};
  if (bias.is_none()) return matrix->device;
  const auto row = view_of(bias);
  if (!row || !is_like_weight(row) || row->shape[0] != matrix->shape[1]) return {};
  return matrix->device;
}

inline void bind_forms(pybind11::module_& module) {
  module.def("fingerprint", [](const pybind11::args& objects) { return fingerprint(objects); });
  const handle host = pybind11::module_::import("torch").attr("device")("cpu").release();
  module.attr("host") = host;
  module.def(
      "device_if_fit",
      [host](handle x, handle weight, handle bias, handle alpha, handle beta) -> pybind11::object {
        const auto device = device_if_fit(x, weight, bias, alpha, beta);
        if (!device) return pybind11::none();
        return device->kind == dlpack::kCpu ? pybind11::reinterpret_borrow<pybind11::object>(host)
                                            : weight.attr("device");
      });
}

}  // namespace sl::bindings
