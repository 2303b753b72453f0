#pragma once

#include <cstdint>

#include "core/compiler.h"

namespace sl {

// 2^32 over the golden ratio. Its multiples spread evenly.
inline constexpr uint32_t kGoldenFraction = 2654435769U;

SL_INLINE constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

// Device code cannot call std::min.
template <class T>
SL_INLINE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

// On numbers, or on each lane of vectors.
template <class T>
SL_INLINE T greatest(T a, T b) {
  return a > b ? a : b;
}

template <class T>
SL_INLINE T if_greater(T a, T b, T then, T otherwise) {
  return a > b ? then : otherwise;
}

template <class T>
SL_INLINE T if_equal(T a, T b, T then, T otherwise) {
  return a == b ? then : otherwise;
}

// Whether 0 <= index < size, in one comparison.
SL_INLINE constexpr bool in_range(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

}  // namespace sl
