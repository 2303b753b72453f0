// With one output, the vector runs along the entries instead. Their weights are first fetched in a
// loop that ignores rows, so that many misses are in flight; each row is then a dot product.
#pragma once

#include <algorithm>

#include "cpu/kernels/dot.h"
#include "cpu/kernels/table.h"
#include "cpu/kernels/write_result.h"

namespace sl::cpu::SL_ISA {

template <class T, class Index>
bool forward_one_output(const ForwardPlan& plan, Range rows) {
  // A row is cut into pieces counted from its own start, so its sum does not depend on `rows`.
  constexpr int64_t kPiece = 256;
  constexpr int64_t kWindow = 8 * kPiece;
  const Rows x = plan.x;
  const auto* indices = x.indices.as<Index>();
  const T* weight = plan.weight.row<T>(0);
  const int64_t last = x.offsets[rows.end];
  const int64_t ahead = plan.strategy.prefetch_distance;
  const int64_t prefetch_end = ahead > 0 ? x.nnz() - ahead : 0;
  T fetched[kWindow];
  Range window{0, 0};

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Sum<T> sum = 0;
    for (int64_t k = x.offsets[row], end = x.offsets[row + 1]; k < end; k += kPiece) {
      const int64_t size = std::min(kPiece, end - k);
      if (k + size > window.end) {
        window = {k, std::min(k + kWindow, last)};
        const int64_t count = window.size();
        SL_UNROLL
        for (int64_t i = 0; i < count; ++i) {
          const int64_t column = read_once(indices[k + i]);
          if (!in_range(column, x.features)) [[unlikely]]
            return false;
          if (k + i < prefetch_end) prefetch(row_address(weight, indices[k + i + ahead], 1));
          fetched[i] = weight[column];
        }
      }
      sum += dot(x.values.as<T>() + k, fetched + (k - window.begin), size);
    }
    Result<T>(plan, row, 0).write(0, ScalarTile<T>{}, &sum);
  }
  return true;
}

}  // namespace sl::cpu::SL_ISA
