#pragma once

#include <array>
#include <cstddef>
#include <functional>

#include "core/arithmetic.h"
#include "cuda/platform.h"

namespace sl::cuda {

// A number that a kernel writes and the host needs.
struct Counter {
  int32_t* on_device;
  std::function<int64_t()> wait_and_read;
};

// Where a call's kernels run, and where their workspace comes from.
struct Context {
  Stream stream;
  // Memory that is the call's until its kernels have run, aligned for any type.
  std::function<std::byte*(int64_t bytes)> allocate;
  std::function<Counter()> new_counter;

  // One buffer of each size, from a single allocation.
  template <class... Sizes>
  std::array<void*, sizeof...(Sizes)> buffers(Sizes... bytes) const {
    constexpr int64_t kAlignment = 256;
    const auto padded = [](int64_t size) { return (size / kAlignment + 1) * kAlignment; };
    std::byte* next = allocate((padded(bytes) + ...));
    const auto take = [&](int64_t size) -> void* {
      forbid(next + size, padded(size) - size);
      next += padded(size);
      return next - padded(size);
    };
    return {take(bytes)...};
  }
};

}  // namespace sl::cuda
