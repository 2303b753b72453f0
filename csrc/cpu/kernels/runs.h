// A run is the entries of a sorted row that lie in a range of columns.
#pragma once

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

struct AnyIndex {};

// A tile of more vectors asks the type at each entry, and is then compiled only once.
template <class Shape, int kMostVectorsApart = 2, class Body>
SL_INLINE auto with_index_for(const Rows& x, const Body& body) {
  if constexpr (Shape::kSize > kMostVectorsApart) {
    return body(AnyIndex{});
  } else {
    return with_index_type(x.indices.type, body);
  }
}

template <class Index>
SL_INLINE int64_t column_at(const Rows& x, int64_t k) {
  if constexpr (std::is_same_v<Index, AnyIndex>) {
    return x.indices.type == Type::kInt32 ? column_at<int32_t>(x, k) : column_at<int64_t>(x, k);
  } else {
    return read_once(x.indices.as<Index>()[k]);
  }
}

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
template <class T>
SL_INLINE void prefetch_entries(const Rows& x, int64_t first) {
  SL_UNROLL
  for (int64_t k = 0; k < 48; k += 16) {
    prefetch(row_address(x.indices.as<std::byte>(), first + k, size_of(x.indices.type)));
    prefetch(row_address(x.values.as<T>(), first + k, 1));
  }
}

}  // namespace sl::cpu::SL_ISA
