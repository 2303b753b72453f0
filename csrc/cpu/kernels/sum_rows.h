#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

// Adds up rows of `matrix`, in order, into one row of its Sum type.
inline void sum_rows(const Matrix& matrix, Range rows, void* sums) {
  with_real_type(matrix.type, [&]<class T>(T) {
    constexpr int64_t kStep = kMaxTileVectors * kLanes<T>;
    for (int64_t first = 0; first < matrix.width; first += kStep) {
      const int64_t elements = std::min(kStep, matrix.width - first);
      with_tile<T>(elements, [&]<class Shape>(Shape tile) {
        typename Shape::Value total[Shape::kSize] = {};
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          SL_UNROLL
          for (int i = 0; i < Shape::kSize; ++i)
            total[i] += tile.read(matrix.row<T>(row) + first, i);
        }
        std::memcpy(static_cast<Sum<T>*>(sums) + first, total, elements * sizeof(Sum<T>));
        return true;
      });
    }
  });
}

}  // namespace sl::cpu::SL_ISA
