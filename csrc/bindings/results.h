// The CPU tensors that native code allocates, all unwritten and contiguous. Large ones come from
// the pool, since a loop frees and needs one on every call, and new pages can cost more than the
// kernel that fills them.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <limits>

#include "bindings/arguments.h"
#include "cpu/base/memory.h"
#include "cpu/base/range.h"
#include "cpu/base/system.h"

namespace sl::bindings {

// In bytes. A tensor on the pool cannot be grown, so an output is one only where malloc may map new
// pages for it. A larger output would push a gradient's block out of the pool.
inline constexpr cpu::Range kPooledOutputs{cpu::kHugePage, cpu::kLargeBlockBytes};
inline constexpr cpu::Range kPooledGradients{256 << 10, std::numeric_limits<int64_t>::max()};

// Set by use_allocator(), and never freed. The function takes the sizes, the strides and the dtype.
inline handle empty_strided;
inline handle dtypes[std::size(kTypeNames)];

inline void use_allocator(pybind11::function function) {
  empty_strided = function.release();
  for (size_t i = 0; i < std::size(dtypes); ++i)
    dtypes[i] = pybind11::getattr(pybind11::module_::import("torch"), kTypeNames[i]).release();
}

// Of a contiguous tensor. It avoids the heap, which a small call would notice.
class Form {
 public:
  Form(Type of_elements, std::initializer_list<int64_t> shape) : type(of_elements) {
    for (size_t i = shape.size(); i-- > 0;) add_in_front(std::data(shape)[i]);
  }

  // The first `count` sizes of `shape` go in front.
  Form& add_in_front(const pybind11::tuple& shape, size_t count) {
    while (count-- > 0) add_in_front(handle(PyTuple_GET_ITEM(shape.ptr(), count)).cast<int64_t>());
    return *this;
  }

  int32_t dimensions() const { return kMostDimensions - first_; }
  const int64_t* sizes() const { return sizes_.data() + first_; }
  const int64_t* strides() const { return strides_.data() + first_; }

  const Type type;
  int64_t bytes = size_of(type);

 private:
  static constexpr int32_t kMostDimensions = 64;  // as in most of PyTorch

  void add_in_front(int64_t size) {
    constexpr int64_t kMostBytes = int64_t{1} << 61;
    require(first_ > 0, "a result", "have at most 64 dimensions");
    require(size >= 0, "a size", "not be negative");
    if (size > 0 && bytes > kMostBytes / size) throw std::bad_alloc();
    bytes *= size;
    sizes_[--first_] = size;
    strides_[first_] = static_cast<int64_t>(stride_);
    stride_ *= std::max<int64_t>(size, 1);
  }

  int32_t first_ = kMostDimensions;
  uint64_t stride_ = 1;  // PyTorch refuses sizes that make it overflow
  std::array<int64_t, kMostDimensions> sizes_, strides_;
};

struct Pooled {
  pybind11::object tensor;
  void* data;
};

inline Pooled new_pooled(const Form& form) {
  struct Owner {
    cpu::Block block;
    dlpack::Managed managed;
  };
  auto* owner = new Owner{cpu::Block(form.bytes), {}};
  const Type type = form.type;
  uint8_t code = is_real(type) ? dlpack::kFloat : dlpack::kInt;
  if (type == Type::kBFloat16) code = dlpack::kBrainFloat;
  void* const data = owner->block.data();
  owner->managed = {
      .major_version = 1,
      .minor_version = 0,
      .owner = owner,
      .release = [](dlpack::Managed* self) { delete static_cast<Owner*>(self->owner); },
      .flags = 0,
      .tensor = {data,
                 {dlpack::kCpu, 0},
                 form.dimensions(),
                 code,
                 static_cast<uint8_t>(8 * size_of(type)),
                 1,
                 form.sizes(),  // PyTorch copies these as it adopts the memory
                 form.strides(),
                 0}};
  void* object = nullptr;
  if (dlpack::torch_exchange->adopt(&owner->managed, &object) != 0)
    throw pybind11::error_already_set();
  return {pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(object)), data};
}

inline pybind11::object new_result(const Form& form, cpu::Range pooled = kPooledOutputs) {
  if (pooled.contains(form.bytes)) return new_pooled(form).tensor;
  require(static_cast<bool>(empty_strided), "a result", "have an allocator");
  const auto stolen = [](PyObject* object) {
    if (object == nullptr) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(object);
  };
  const auto as_tuple = [&](const int64_t* numbers) {
    pybind11::object made = stolen(PyTuple_New(form.dimensions()));
    for (int i = 0; i < form.dimensions(); ++i)
      PyTuple_SET_ITEM(made.ptr(), i, stolen(PyLong_FromLongLong(numbers[i])).release().ptr());
    return made;
  };
  const auto arguments = pybind11::make_tuple(as_tuple(form.sizes()), as_tuple(form.strides()),
                                              dtypes[static_cast<int>(form.type)]);
  auto result = stolen(PyObject_Call(empty_strided.ptr(), arguments.ptr(), nullptr));
  if (form.bytes >= pooled.end) cpu::advise_huge_pages(dlpack::borrow(result).data, form.bytes);
  return result;
}

inline void bind_results(pybind11::module_& module) {
  const auto form_of = [](handle like, const pybind11::tuple& shape) {
    return Form(Arguments::type_of(dlpack::borrow(like), "like"), {})
        .add_in_front(shape, shape.size());
  };
  module.def("use_allocator", use_allocator);
  module.def("new_result", [form_of](handle like, const pybind11::tuple& shape) {
    return new_result(form_of(like, shape));
  });
  module.def("new_gradient", [form_of](handle like, const pybind11::tuple& shape, bool /*dense*/) {
    return new_result(form_of(like, shape), kPooledGradients);
  });
}

}  // namespace sl::bindings
