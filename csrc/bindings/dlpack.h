// The part of the DLPack 1.x binary interface that lends a view of a Python tensor. It copies
// nothing and takes no ownership: the view is good while the caller holds the tensor.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace sl::dlpack {

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kCuda = 2;
inline constexpr int32_t kPinnedHost = 3;

inline constexpr uint8_t kInt = 0;
inline constexpr uint8_t kFloat = 2;
inline constexpr uint8_t kBrainFloat = 4;

struct Device {
  int32_t kind;
  int32_t index;
};

struct Tensor {
  void* data;
  Device device;
  int32_t dimensions;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major_version;
  uint32_t minor_version;
  const Exchange* older;
  void* owning_functions[3];
  int (*lend)(void* object, Tensor* out);
};

inline const Exchange& exchange_of(pybind11::handle tensor_class) {
  const pybind11::capsule capsule = tensor_class.attr("__dlpack_c_exchange_api__");
  const auto* exchange = capsule.get_pointer<Exchange>();
  while (exchange != nullptr && exchange->major_version != 1) exchange = exchange->older;
  if (exchange == nullptr || exchange->lend == nullptr) {
    throw pybind11::import_error("this PyTorch does not offer version 1 of DLPack's exchange API");
  }
  return *exchange;
}

// Set by connect().
inline PyTypeObject* torch_tensor = nullptr;
inline const Exchange* torch_exchange = nullptr;

inline void connect() {
  const pybind11::object tensor_class = pybind11::module_::import("torch").attr("Tensor");
  torch_exchange = &exchange_of(tensor_class);
  torch_tensor = reinterpret_cast<PyTypeObject*>(tensor_class.ptr());
}

inline Tensor borrow(pybind11::handle object) {
  if (PyObject_TypeCheck(object.ptr(), torch_tensor) == 0) {
    throw pybind11::type_error("expected a torch.Tensor");
  }
  Tensor tensor{};
  if (torch_exchange->lend(object.ptr(), &tensor) != 0) throw pybind11::error_already_set();
  return tensor;
}

}  // namespace sl::dlpack
