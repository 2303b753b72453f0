// The CPU tensors that native code allocates, all unwritten and contiguous. Large ones come from
// the pool, since a loop frees and needs one on every call, and new pages can cost more than the
// kernel that fills them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "bindings/arguments.h"
#include "cpu/base/memory.h"
#include "cpu/base/range.h"
#include "cpu/base/system.h"

namespace sl::bindings {

using Sizes = std::vector<int64_t>;

// In bytes. A tensor on the pool cannot be grown, so an output is one only where malloc may map new
// pages for it. A larger output would push a gradient's block out of the pool.
inline constexpr cpu::Range kPooledOutputs{cpu::kHugePage, cpu::kLargeBlockBytes};
inline constexpr cpu::Range kPooledGradients{256 << 10, std::numeric_limits<int64_t>::max()};

// Set by use_allocator(). It takes the sizes, the strides and the dtype, and is never freed.
inline handle empty_strided;

inline void use_allocator(pybind11::function function) { empty_strided = function.release(); }

inline int64_t bytes_for(Type type, const Sizes& sizes) {
  constexpr int64_t kMostBytes = int64_t{1} << 61;
  int64_t bytes = size_of(type);
  for (const int64_t size : sizes) {
    require(size >= 0, "a size", "not be negative");
    if (size > 0 && bytes > kMostBytes / size) throw std::bad_alloc();
    bytes *= size;
  }
  return bytes;
}

inline Sizes strides_of(const Sizes& sizes) {
  Sizes strides(sizes.size());
  uint64_t stride = 1;  // PyTorch refuses sizes that make it overflow
  for (size_t i = sizes.size(); i-- > 0;) {
    strides[i] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(sizes[i], 1);
  }
  return strides;
}

struct Pooled {
  pybind11::object tensor;
  void* data;
};

inline Pooled new_pooled(Type type, const Sizes& sizes) {
  struct Owner {
    cpu::Block block;
    Sizes sizes, strides;
    dlpack::Managed managed;
  };
  auto* owner = new Owner{cpu::Block(bytes_for(type, sizes)), sizes, strides_of(sizes), {}};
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
                 static_cast<int32_t>(sizes.size()),
                 code,
                 static_cast<uint8_t>(8 * size_of(type)),
                 1,
                 owner->sizes.data(),
                 owner->strides.data(),
                 0}};
  void* object = nullptr;
  if (dlpack::torch_exchange->adopt(&owner->managed, &object) != 0)
    throw pybind11::error_already_set();
  return {pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(object)), data};
}

// `like` is a tensor of that type.
inline pybind11::object new_result(handle like, Type type, const Sizes& sizes,
                                   cpu::Range pooled = kPooledOutputs) {
  static const handle dtype = interned("dtype");
  const int64_t bytes = bytes_for(type, sizes);
  if (pooled.contains(bytes)) return new_pooled(type, sizes).tensor;
  require(static_cast<bool>(empty_strided), "a result", "have an allocator");
  const auto as_tuple = [](const Sizes& numbers) {
    pybind11::tuple tuple(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) tuple[i] = numbers[i];
    return tuple;
  };
  auto result = empty_strided(as_tuple(sizes), as_tuple(strides_of(sizes)), like.attr(dtype));
  if (bytes >= pooled.end) cpu::advise_huge_pages(dlpack::borrow(result).data, bytes);
  return result;
}

inline void bind_results(pybind11::module_& module) {
  const auto type_of = [](handle like) { return Arguments::type_of(dlpack::borrow(like), "like"); };
  module.def("use_allocator", use_allocator);
  module.def("new_result", [type_of](handle like, const Sizes& shape) {
    return new_result(like, type_of(like), shape);
  });
  module.def("new_gradient", [type_of](handle like, const Sizes& shape, bool /*dense*/) {
    return new_result(like, type_of(like), shape, kPooledGradients);
  });
}

}  // namespace sl::bindings
