#pragma once

#include <cstdint>

#include "core/compiler.h"

namespace sl {

SL_INLINE constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

// Device code cannot call std::min.
template <class T>
SL_INLINE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

// Whether 0 <= index < size, in one comparison.
SL_INLINE constexpr bool in_range(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

}  // namespace sl
