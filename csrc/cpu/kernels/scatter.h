// The dense weight gradient of a narrow layer: out[column] += value * upstream[row], in stored
// order. A thread reads every entry and adds those whose column it owns, so no two write to one
// place.
#pragma once

#include <algorithm>

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

template <class T, class Shape>
SL_INLINE void add_entries(const ScatterPlan& plan, const Entry<T>* entries, int64_t count,
                           Shape tile) {
  constexpr int64_t kAhead = 96;
  const int64_t width = std::is_same_v<Shape, ScalarTile<T>> ? 1 : plan.out.width;
  T* const out = plan.out.row<T>(0);
  const T* upstream = plan.upstream.row<T>(0);
  for (int64_t k = 0; k < count; ++k) {
    prefetch(row_address(out, entries[std::min(k + kAhead, count - 1)].column, width));
    T* target = out + entries[k].column * width;
    const T* source = upstream + entries[k].row * width;
    const auto value = Shape::spread(entries[k].value);
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i) {
      tile.write(target, i, multiply_add(value, tile.read(source, i), tile.read(target, i)));
    }
  }
}

// Ownership is too random to branch on. Every entry is copied, and only an owned one is kept.
template <class T, class Index, class Shape>
bool scatter_tiles(const ScatterPlan plan, Range columns, Shape tile) {
  constexpr int64_t kChunk = 2048;
  const Rows& x = plan.x;
  Entry<T> owned[kChunk];
  for (int64_t k = 0, row = 0; k < x.nnz();) {
    const int64_t chunk_end = std::min(k + kChunk, x.nnz());
    Entry<T>* next = owned;
    while (k < chunk_end) {
      while (x.offsets[row + 1] <= k) ++row;
      for (const int64_t end = std::min<int64_t>(x.offsets[row + 1], chunk_end); k < end; ++k) {
        const int64_t column = read_once(x.indices.as<Index>()[k]);
        if (!in_range(column, x.features)) [[unlikely]]
          return false;
        next->column = static_cast<int32_t>(column);
        next->row = static_cast<int32_t>(row);
        next->value = x.values.as<T>()[k];
        next += static_cast<int64_t>(columns.contains(column));
      }
    }
    add_entries(plan, owned, next - owned, tile);
  }
  return true;
}

template <class T>
bool scatter_typed(const ScatterPlan& plan, Range columns) {
  constexpr int kMostVectors = kScatterRowBytes / sizeof(Vector<T>);
  return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
    return with_tile<T, kMostVectors>(plan.upstream.width, [&]<class Shape>(Shape tile) {
      return scatter_tiles<T, Index>(plan, columns, tile);
    });
  });
}

inline bool scatter(const ScatterPlan& plan, Range columns) {
  return with_sum_type(plan.out.type, [&]<class T>(T) { return scatter_typed<T>(plan, columns); });
}

}  // namespace sl::cpu::SL_ISA
