// Loops that carry core/optim/rule.h over rows of a weight and its moments.
#pragma once

#include <algorithm>

#include "cpu/base/range.h"
#include "cpu/kernels/elements.h"

namespace sl::cpu::SL_ISA {

// Updates the rows at some positions of the gradient.
template <class T, bool kOneWide>
SL_FLATTEN void update_touched(const Update op, Range positions) {
  const Elements<T, kOneWide> elements(op.tensors);
  const auto rule = op.rule.as<Sum<T>>();
  const auto* row_ids = op.gradient.row_ids.as<int64_t>();
  const int64_t width = elements.width();
  const int64_t ahead = elements.prefetch_distance();
  for (int64_t k = positions.begin; k < positions.end; ++k) {
    const int64_t row = read_once(row_ids[k]);
    if (!in_range(row, op.tensors.weight.rows)) continue;
    const int64_t next = std::min(k + ahead, positions.end - 1);
    const Later later{static_cast<int32_t>(row_ids[next]) * width,
                      row_address(op.gradient.values.row<T>(0), next, width)};
    elements.change(row * width, width, later, [&](auto& x, auto read) {
      step(x, read(op.gradient.values.row<T>(k)), rule, op.tensors, SquareRoot{});
    });
  }
}

// Updates every element of some rows. Their gradient is made dense a chunk at a time, in the L1
// cache, so that vectors run across the ends of narrow rows.
template <class T>
SL_FLATTEN void update_every(const Update op, Range rows) {
  constexpr int64_t kChunk = 1024;
  const Elements<T> elements(op.tensors);
  const auto rule = op.rule.as<Sum<T>>();
  const auto* row_ids = op.gradient.row_ids.as<int64_t>();
  const int64_t touched = op.gradient.row_ids.size;
  const int64_t width = op.tensors.weight.width;
  int64_t k = std::lower_bound(row_ids, row_ids + touched, rows.begin) - row_ids;
  for (int64_t first = rows.begin * width; first < rows.end * width; first += kChunk) {
    const int64_t count = std::min(kChunk, rows.end * width - first);
    T dense[kChunk] = {};
    for (; k < touched; ++k) {
      const int64_t row = read_once(row_ids[k]);
      if (!in_range(row, rows.end)) break;
      const int64_t start = row * width - first;
      const T* source = op.gradient.values.row<T>(k);
      if (width == 1 && in_range(start, count)) {
        dense[start] = *source;
        continue;
      }
      const int64_t end = std::min(start + width, count);
      for (int64_t i = std::max<int64_t>(start, 0); i < end; ++i) dense[i] = source[i - start];
      if (start + width > count) break;
    }
    elements.change(first, count, {first + kChunk}, [&](auto& x, auto read) {
      step(x, read(dense), rule, op.tensors, SquareRoot{});
    });
  }
}

// `part` is of the weight's rows if the update is of every row, and otherwise of the gradient's.
inline void update(const Update& op, Range part) {
  with_real_type(op.tensors.weight.type, [&]<class T>(T) {
    if (op.every_row) return update_every<T>(op, part);
    return op.tensors.weight.width == 1 ? update_touched<T, true>(op, part)
                                        : update_touched<T, false>(op, part);
  });
}

}  // namespace sl::cpu::SL_ISA
