// The loop that carries core/optim/drift.h over rows of a weight and its moments.
#include <algorithm>
#include <atomic>

#include "cpu/base/range.h"
#include "cpu/kernels/elements.h"
#include "cpu/kernels/entry_points.h"

namespace sl::cpu::SL_ISA {
namespace {

// Rows are claimed a chunk at a time, by swapping their stamps, so that each drifts on one thread
// only and can be prefetched.
template <class T, bool kIsAdam, bool kOneWide>
SL_FLATTEN void catch_up_typed(const CatchUp op, Range entries) {
  constexpr int64_t kChunk = 1024;
  constexpr int64_t kStampsAhead = 32;
  const Elements<T, kIsAdam ? kAdamDrifts : kSgdDrifts, kOneWide> elements(op.tensors);
  const int64_t width = elements.width();
  const auto row_at = [&](int64_t k) -> int64_t {
    if (op.indices.data == nullptr) return k;
    return with_index_type(op.indices.type, [&]<class Index>(Index) -> int64_t {
      return read_once(op.indices.as<Index>()[k]);
    });
  };
  const auto stamp_of = [&](int64_t row) { return std::atomic_ref<int32_t>(op.stamps[row]); };
  // No other thread wants a distinct row, and a locked swap would be most of the work.
  const auto claim = [&](int64_t row) {
    if (!op.are_distinct) return stamp_of(row).exchange(op.steps, std::memory_order_relaxed);
    const int32_t stamp = stamp_of(row).load(std::memory_order_relaxed);
    stamp_of(row).store(op.steps, std::memory_order_relaxed);
    return stamp;
  };
  for (int64_t k = entries.begin; k < entries.end;) {
    int64_t rows[kChunk];
    int32_t stamps[kChunk];
    // A swap waits for its cache line, so all of a chunk's lines are asked for before the first.
    int64_t stale = 0;
    for (; k < entries.end && stale < kChunk; ++k) {
      if (k + kStampsAhead < entries.end)
        prefetch(row_address(op.stamps, row_at(k + kStampsAhead), 1));
      const int64_t row = row_at(k);
      if (!in_range(row, op.tensors.weight.rows)) continue;
      rows[stale] = row;
      stale += static_cast<int64_t>(stamp_of(row).load(std::memory_order_relaxed) != op.steps);
    }
    for (int64_t i = 0; i < stale; ++i) prefetch_to_write(row_address(op.stamps, rows[i], 1));
    int64_t count = 0;
    for (int64_t i = 0; i < stale; ++i) {
      rows[count] = rows[i];
      stamps[count] = claim(rows[i]);
      prefetch(row_address(op.drifts, stamps[count], 1));
      if (count < elements.rows_ahead()) elements.fetch_row(rows[count]);
      count += static_cast<int64_t>(in_range(stamps[count], op.steps));
    }
    for (int64_t i = 0; i < count; ++i) {
      const auto by = op.drifts[stamps[i]].template as<Sum<T>>();
      const Later later = elements.later(i, count, [&](int64_t j) { return rows[j]; });
      elements.change(rows[i] * width, width, later,
                      [&](auto& x, auto /*read*/) { drift(x, by, kIsAdam, SquareRoot{}); });
    }
  }
}

}  // namespace

void catch_up(const CatchUp& op, Range entries) {
  with_sum_type(op.tensors.weight.type, [&]<class T>(T) {
    if (op.tensors.second == nullptr) return catch_up_typed<T, false, false>(op, entries);
    return op.tensors.weight.width == 1 ? catch_up_typed<T, true, true>(op, entries)
                                        : catch_up_typed<T, true, false>(op, entries);
  });
}

}  // namespace sl::cpu::SL_ISA
