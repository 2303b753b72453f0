// A run is the entries of a sorted row that lie in a range of columns.
#pragma once

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

// A binary search without branches. Whatever the order, it gives a position in [begin, end].
template <class Index>
SL_INLINE int64_t first_entry_from(const Index* indices, Range entries, int64_t column) {
  if (entries.size() == 0) return entries.begin;
  int64_t first = entries.begin;
  for (int64_t size = entries.size(); size > 1; size -= size / 2)
    first += indices[first + size / 2 - 1] < column ? size / 2 : 0;
  return first + static_cast<int64_t>(indices[first] < column);
}

// A kernel that takes a short run from each row reads too many streams for the processor to follow.
template <class Index, class T>
SL_INLINE void prefetch_entries(const Rows& x, int64_t first) {
  SL_UNROLL
  for (int64_t k = 0; k < 48; k += 16) {
    prefetch(row_address(x.indices.as<Index>(), first + k, 1));
    prefetch(row_address(x.values.as<T>(), first + k, 1));
  }
}

}  // namespace sl::cpu::SL_ISA
