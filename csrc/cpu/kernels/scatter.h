// The weight gradient of a narrow layer: out[column] += value * upstream[row], in stored order.
// A thread reads every entry and adds those whose column it owns, so no two write to one place.
#pragma once

#include <algorithm>

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

template <class T>
struct Entry {
  int32_t row;
  int32_t column;
  T value;
};

template <class T, class Shape>
SL_INLINE void add_entries(const Entry<T>* entries, int64_t count, Matrix upstream, Matrix out,
                           Shape tile) {
  constexpr int64_t kAhead = 32;
  for (int64_t k = 0; k < count; ++k) {
    if (k + kAhead < count) prefetch_row(out.row<T>(0), entries[k + kAhead].column, out.width, 1);
    const T* source = upstream.row<T>(entries[k].row);
    T* target = out.row<T>(entries[k].column);
    const auto value = Shape::spread(entries[k].value);
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i) {
      tile.write(target, i, multiply_add(value, tile.read(source, i), tile.read(target, i)));
    }
  }
}

template <class T, class Index, class Shape>
bool scatter_tile(const ScatterPlan& plan, Range columns, Shape tile) {
  constexpr int64_t kChunk = 1024;
  const Rows x = plan.x;
  const auto* indices = x.indices.as<Index>();
  const auto* values = x.values.as<T>();
  Entry<T> owned[kChunk];
  int32_t row = 0;
  for (int64_t k = 0; k < x.nnz();) {
    const int64_t chunk_end = std::min(k + kChunk, x.nnz());
    int64_t count = 0;
    while (k < chunk_end) {
      while (x.offsets[row + 1] <= k) ++row;
      // Ownership is too random to branch on: every entry is noted, and kept by counting it.
      for (const int64_t end = std::min<int64_t>(x.offsets[row + 1], chunk_end); k < end; ++k) {
        const int64_t column = read_once(indices[k]);
        if (!in_range(column, x.features)) [[unlikely]]
          return false;
        owned[count] = {row, static_cast<int32_t>(column), values[k]};
        count += static_cast<int64_t>(in_range(column - columns.begin, columns.size()));
      }
    }
    add_entries(owned, count, plan.upstream, plan.out, tile);
  }
  return true;
}

template <class T>
bool scatter_typed(const ScatterPlan& plan, Range columns) {
  constexpr int kMostVectors = kScatterRowBytes / sizeof(Vector<T>);
  return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
    return with_tile<T, kMostVectors>(
        plan.out.width, [&](auto tile) { return scatter_tile<T, Index>(plan, columns, tile); });
  });
}

inline bool scatter(const ScatterPlan& plan, Range columns) {
  return plan.out.type == Type::kFloat32 ? scatter_typed<float>(plan, columns)
                                         : scatter_typed<double>(plan, columns);
}

}  // namespace sl::cpu::SL_ISA
