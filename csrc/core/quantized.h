// A row of an int8 weight holds a code for each output, padding to a multiple of four bytes, and a
// RowScale. Scales in an array of their own would make each entry visit a second page of memory.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/compiler.h"

namespace sl {

// The code c stands for scale * c + offset.
struct RowScale {
  float scale;
  float offset;
};

inline constexpr int64_t kRowScaleBytes = sizeof(RowScale);

constexpr int64_t quantized_row_bytes(int64_t outputs) {
  return (outputs + 3) / 4 * 4 + kRowScaleBytes;
}

// On a GPU, the row must be aligned to four bytes. In a mapped file it may not be.
SL_INLINE RowScale scale_before(const int8_t* end_of_row) {
#ifdef __CUDA_ARCH__
  return reinterpret_cast<const RowScale*>(end_of_row)[-1];
#else
  RowScale result;
  std::memcpy(&result, end_of_row - kRowScaleBytes, kRowScaleBytes);
  return result;
#endif
}

}  // namespace sl
