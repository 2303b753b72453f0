// One row of a weight's gradient, summed in registers from the entries of its column. The update
// asks for it just before it is spent, so the arithmetic hides the wait for the weight's next rows.
#include <algorithm>

#include "cpu/kernels/gradient_rows.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {
namespace {

template <class T, class Shape>
SL_INLINE void sum_tile(const UpdatePlan& plan, int64_t position, Range outputs) {
  const Shape tile(outputs.size());
  const Transpose& columns = *plan.columns;
  const T* upstream = plan.upstream.row<T>(0) + outputs.begin;
  typename Shape::Sums sums{};
  for (int64_t k = columns.offsets[position], end = columns.offsets[position + 1]; k < end; ++k) {
    const auto value = Shape::spread(widen(static_cast<const T*>(columns.values)[k]));
    const T* row = upstream + columns.rows[k] * plan.upstream.width;
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i)
      sums.v[i] = multiply_add(value, tile.read(row, i), sums.v[i]);
  }
  T* const out = plan.gradient.values.row<T>(0) + outputs.begin;
  SL_UNROLL
  for (int i = 0; i < Shape::kSize; ++i) tile.write(out, i, sums.v[i]);
}

template <class T>
using WidestTile = Tile<T, kWidestTile<T>>;

template <class T>
SL_APART void sum_widest(const UpdatePlan& plan, int64_t position, int64_t first) {
  sum_tile<T, WidestTile<T>>(plan, position, {first, first + WidestTile<T>::kElements});
}

// What is left of a row after its widest tiles. It may overlap them, to fill a vector.
template <class T>
SL_INLINE Range last_tile(int64_t width) {
  const int64_t before = (width - 1) / WidestTile<T>::kElements * WidestTile<T>::kElements;
  return {std::min(before, width - kLanes<T>), width};
}

// Another core may have written a row of the upstream gradient, so its first use here is slow.
template <class T>
SL_INLINE void prefetch_later_entries(const UpdatePlan& plan, int64_t position) {
  constexpr int64_t kAhead = 8;
  const Transpose& columns = *plan.columns;
  const int64_t all = columns.offsets[plan.gradient.row_ids.size];
  const int64_t end = std::min(columns.offsets[position + 1] + kAhead, all);
  const int64_t bytes = std::min(plan.upstream.row_bytes(), 16 * kCacheLine);
  for (int64_t k = columns.offsets[position] + kAhead; k < end; ++k)
    prefetch_row(plan.upstream.row<T>(0), columns.rows[k], plan.upstream.width, bytes);
}

template <class T, class Last>
SL_APART void sum_column(const UpdatePlan& plan, int64_t position) {
  constexpr int64_t kMostUses = 12;  // with more, too few of them are first uses
  if (plan.x.nnz() <= kMostUses * plan.upstream.rows) prefetch_later_entries<T>(plan, position);
  const KeepDenormals as_in_other_sums(*plan.flush);
  constexpr int64_t kStep = WidestTile<T>::kElements;
  for (int64_t first = 0; first + kStep < plan.upstream.width; first += kStep)
    sum_widest<T>(plan, position, first);
  sum_tile<T, Last>(plan, position, last_tile<T>(plan.upstream.width));
}

}  // namespace

// The rows must be wider than kInterleavedSumBytes.
SumColumn sum_column_for(const Matrix& upstream) {
  return with_real_type(upstream.type, [&]<class T>(T) {
    return with_tile<T, kWidestTile<T>>(last_tile<T>(upstream.width).size(),
                                        []<class Last>(Last) -> SumColumn {
                                          if constexpr (Last::kElements >= kLanes<T>)
                                            return sum_column<T, Last>;
                                          return nullptr;
                                        });
  });
}

}  // namespace sl::cpu::SL_ISA
