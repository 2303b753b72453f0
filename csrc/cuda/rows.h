// Reading a batch's structure on the device, without trusting it.
#pragma once

#include "core/views.h"

namespace sl::cuda {

// The same branch is taken by every thread, and it halves the kernels to compile.
SL_INLINE int64_t number_at(const Array& array, int64_t position) {
  return array.type == Type::kInt32 ? array.as<int32_t>()[position] : array.as<int64_t>()[position];
}

// Positions of entries. They are below 2^31, so adding a step to one cannot wrap.
struct Span {
  uint32_t begin;
  uint32_t end;

  SL_INLINE uint32_t size() const { return end - begin; }
};

// Offsets that lead outside the batch give no entries.
SL_INLINE Span entries_of(const Batch& x, int64_t row) {
  const int64_t begin = number_at(x.offsets, row);
  const int64_t end = number_at(x.offsets, row + 1);
  if (begin < 0 || end < begin || end > x.nnz()) return {0, 0};
  return {static_cast<uint32_t>(begin), static_cast<uint32_t>(end)};
}

// The last row in [first, end) that starts at or before an entry, or else `first`.
SL_INLINE uint32_t row_of(const Batch& x, uint32_t entry, uint32_t first, uint32_t end) {
  while (end - first > 1) {
    const uint32_t middle = (first + end) / 2;
    if (number_at(x.offsets, middle) <= entry) {
      first = middle;
    } else {
      end = middle;
    }
  }
  return first;
}

// Whether an entry lies in a row. Those in a batch's spare room, after its last row, lie in none.
SL_INLINE bool is_in_row(const Batch& x, uint32_t entry, uint32_t row) {
  const Span entries = entries_of(x, row);
  return entry >= entries.begin && entry < entries.end;
}

}  // namespace sl::cuda
