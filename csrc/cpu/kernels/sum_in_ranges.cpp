// The row-sparse gradient of a narrow layer, with no entry moved. A thread owns a range of columns,
// which in a sorted row is one run of entries. It marks its columns in a bitmap, and then adds each
// entry to the sum whose number is the count of marks before its column.
#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/runs.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {
namespace {

template <class Index>
int64_t mark_range_typed(const ColumnRange own) {
  const Rows& x = own.x;
  const auto* indices = x.indices.as<Index>();
  for (int64_t row = 0; row < x.count; ++row) {
    const Range all{x.offsets[row], x.offsets[row + 1]};
    const auto [low, high] = own.columns;
    own.runs[row] = {own.is_first ? all.begin : first_entry_from(indices, all, low),
                     own.is_last ? all.end : first_entry_from(indices, all, high)};
  }
  int64_t marked = 0;
  for (int64_t row = 0; row < x.count; ++row) {
    const Range run = own.runs[row];
    if (run.size() < 0) return 0;
    for (int64_t k = run.begin; k < run.end; ++k) {
      const int64_t column = read_once(indices[k]);
      if (!own.columns.contains(column)) [[unlikely]]
        return 0;
      own.mark(column);
    }
    marked += run.size();
  }
  return marked;
}

template <class T, class Index, class Shape>
int64_t sum_range_typed(const ColumnRange own, const RangeSums plan, Shape tile) {
  using Sums = typename Shape::Sums;
  const auto* indices = own.x.indices.as<Index>();
  const T* values = own.x.values.as<T>();
  auto* sums = static_cast<Sums*>(plan.scratch);
  auto* row_ids = plan.out.row_ids.as<int64_t>() + plan.slots.begin;
  std::memset(plan.scratch, 0, plan.slots.size() * sizeof(Sums));
  std::fill_n(row_ids, plan.slots.size(), 0);  // in case a column has left the batch since
  int64_t added = 0;
  for (int64_t row = 0; row < own.x.count; ++row) {
    added += own.runs[row].size();
    Sums upstream;
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i) upstream.v[i] = tile.read(plan.upstream.row<T>(row), i);
    for (int64_t k = own.runs[row].begin, end = own.runs[row].end; k < end; ++k) {
      const int64_t column = read_once(indices[k]);
      const int64_t slot = own.columns.contains(column) ? own.slot_of(column) : -1;
      if (slot < 0) [[unlikely]]
        return 0;
      row_ids[slot] = column;
      const auto value = Shape::spread(widen(values[k]));
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i)
        sums[slot].v[i] = add_term(value, upstream.v[i], sums[slot].v[i]);
    }
  }
  const auto alpha = Shape::spread(static_cast<Sum<T>>(plan.alpha));
  for (int64_t slot = 0; slot < plan.slots.size(); ++slot) {
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i)
      tile.write(plan.out.values.row<T>(plan.slots.begin + slot), i, alpha * sums[slot].v[i]);
  }
  return added;
}

}  // namespace

// Returns the number of its entries, or 0 if a run has another thread's column or a bad one.
int64_t mark_range(const ColumnRange& own) {
  return with_index_type(own.x.indices.type,
                         [&]<class Index>(Index) { return mark_range_typed<Index>(own); });
}

// Fills in marks_before, and returns the number of all marks.
int64_t count_marks(const ColumnRange& own) {
  int32_t count = 0;
  for (int64_t word = 0, words = ceil_div(own.columns.size(), 64); word < words; ++word) {
    own.marks_before[word] = count;
    count += std::popcount(own.marks[word]);
  }
  return count;
}

// Returns the number of its entries, or 0 if one has changed since it was marked.
int64_t sum_range(const ColumnRange& own, const RangeSums& plan) {
  return with_real_type(plan.upstream.type, [&]<class T>(T) {
    return with_index_type(own.x.indices.type, [&]<class Index>(Index) {
      constexpr int kMostVectors = kRangeSumBytes / sizeof(Vector<T>);
      return with_tile<T, kMostVectors>(plan.upstream.width, [&](auto tile) {
        return sum_range_typed<T, Index>(own, plan, tile);
      });
    });
  });
}

}  // namespace sl::cpu::SL_ISA
