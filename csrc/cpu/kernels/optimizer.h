// Loops that carry the arithmetic of core/update.h over rows of a weight and its moments.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/kernels/elements.h"
#include "cpu/range.h"

namespace sl::cpu::SL_ISA {

// Updates the rows at some positions of the gradient.
template <class T, bool kOneWide>
SL_FLATTEN void update_touched(const Update op, Range positions) {
  const Elements<T, kOneWide> elements(op.trained);
  const auto rule = op.rule.as<Sum<T>>();
  const auto* columns = op.gradient.columns.as<int64_t>();
  const int64_t width = elements.width();
  const int64_t ahead = elements.prefetch_distance();
  for (int64_t k = positions.begin; k < positions.end; ++k) {
    const int64_t row = read_once(columns[k]);
    if (!in_range(row, op.trained.weight.rows)) continue;
    const int64_t next = std::min(k + ahead, positions.end - 1);
    const Later later{static_cast<int32_t>(columns[next]) * width,
                      row_address(op.gradient.rows.row<T>(0), next, width)};
    elements.change(row * width, width, later, [&](auto& x, auto read) {
      step(x, read(op.gradient.rows.row<T>(k)), rule, op.trained, SquareRoot{});
    });
  }
}

// Updates every element of some rows. Their gradient is made dense a chunk at a time, in the L1
// cache, so that vectors run across the ends of narrow rows.
template <class T>
SL_FLATTEN void update_every(const Update op, Range rows) {
  constexpr int64_t kChunk = 1024;
  const Elements<T> elements(op.trained);
  const auto rule = op.rule.as<Sum<T>>();
  const auto* columns = op.gradient.columns.as<int64_t>();
  const int64_t touched = op.gradient.columns.size;
  const int64_t width = op.trained.weight.width;
  int64_t k = std::lower_bound(columns, columns + touched, rows.begin) - columns;
  for (int64_t first = rows.begin * width; first < rows.end * width; first += kChunk) {
    const int64_t count = std::min(kChunk, rows.end * width - first);
    T dense[kChunk] = {};
    for (; k < touched; ++k) {
      const int64_t row = read_once(columns[k]);
      if (!in_range(row, rows.end)) break;
      const int64_t start = row * width - first;
      const T* source = op.gradient.rows.row<T>(k);
      if (width == 1 && in_range(start, count)) {
        dense[start] = *source;
        continue;
      }
      const int64_t end = std::min(start + width, count);
      for (int64_t i = std::max<int64_t>(start, 0); i < end; ++i) dense[i] = source[i - start];
      if (start + width > count) break;
    }
    elements.change(first, count, {first + kChunk}, [&](auto& x, auto read) {
      step(x, read(dense), rule, op.trained, SquareRoot{});
    });
  }
}

// `part` is of the weight's rows if the update is of every row, and otherwise of the gradient's.
inline void update(const Update& op, Range part) {
  with_real_type(op.trained.weight.type, [&]<class T>(T) {
    if (op.every_row) return update_every<T>(op, part);
    return op.trained.weight.width == 1 ? update_touched<T, true>(op, part)
                                        : update_touched<T, false>(op, part);
  });
}

// Rows are claimed a chunk at a time, by swapping their stamps, so that each drifts on one thread
// only and can be prefetched.
template <class T, bool kOneWide>
SL_FLATTEN void catch_up_typed(const CatchUp op, Range entries) {
  constexpr int64_t kChunk = 1024;
  constexpr int64_t kStampsAhead = 32;
  const Elements<T, kOneWide> elements(op.trained);
  const int64_t width = elements.width();
  const int64_t ahead = elements.prefetch_distance();
  const auto row_at = [&](int64_t k) -> int64_t {
    if (op.indices.data == nullptr) return k;
    return with_index_type(op.indices.type, [&]<class Index>(Index) -> int64_t {
      return read_once(op.indices.as<Index>()[k]);
    });
  };
  const auto stamp_of = [&](int64_t row) { return std::atomic_ref<int32_t>(op.stamps[row]); };
  for (int64_t k = entries.begin; k < entries.end;) {
    int64_t rows[kChunk];
    int32_t stamps[kChunk];
    // A swap waits for its cache line, so all of a chunk's lines are asked for before the first.
    int64_t stale = 0;
    for (; k < entries.end && stale < kChunk; ++k) {
      if (k + kStampsAhead < entries.end)
        prefetch(row_address(op.stamps, row_at(k + kStampsAhead), 1));
      const int64_t row = row_at(k);
      if (!in_range(row, op.trained.weight.rows)) continue;
      rows[stale] = row;
      stale += static_cast<int64_t>(stamp_of(row).load(std::memory_order_relaxed) != op.mark);
    }
    for (int64_t i = 0; i < stale; ++i) prefetch_to_write(row_address(op.stamps, rows[i], 1));
    int64_t count = 0;
    for (int64_t i = 0; i < stale; ++i) {
      rows[count] = rows[i];
      stamps[count] = stamp_of(rows[i]).exchange(op.mark, std::memory_order_relaxed);
      count += static_cast<int64_t>(in_range(stamps[count], op.steps));
    }
    for (int64_t i = 0; i < count; ++i) {
      const auto by = op.drifts[stamps[i]].template as<Sum<T>>();
      elements.change(rows[i] * width, width, {rows[std::min(i + ahead, count - 1)] * width},
                      [&](auto& x, auto /*read*/) { drift(x, by, op.trained, SquareRoot{}); });
    }
  }
}

inline void catch_up(const CatchUp& op, Range entries) {
  const auto run = [&]<class T>(T) {
    return op.trained.weight.width == 1 ? catch_up_typed<T, true>(op, entries)
                                        : catch_up_typed<T, false>(op, entries);
  };
  return op.trained.weight.type == Type::kFloat32 ? run(float{}) : run(double{});
}

}  // namespace sl::cpu::SL_ISA
