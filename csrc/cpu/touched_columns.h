#pragma once

#include "cpu/rows.h"

namespace sl::cpu {

// The distinct columns of a batch.
struct TouchedColumns {
  int64_t count;
  Scratch<int32_t> columns;  // ascending
  Scratch<int32_t> slots;    // for each entry, the position of its column in `columns`

  // The batch without its untouched columns.
  Rows compact(const Rows& x) const {
    return {x.offsets, x.count, {slots.data(), Type::kInt32, x.nnz()}, x.values, count};
  }
};

// Takes time and memory in proportion to the entries, however many features there are.
TouchedColumns touched_columns(const Rows& x, int threads);

}  // namespace sl::cpu
