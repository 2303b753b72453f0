#pragma once

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

// Scales one tile of a row's sums, adds the bias, and rounds once into the output.
template <class T, class Shape>
SL_INLINE void write_result(const ForwardPlan& plan, int64_t row, int64_t first_output,
                            const Shape& tile, const typename Shape::Value* sums) {
  const auto alpha = Shape::spread(static_cast<Sum<T>>(plan.alpha));
  const auto beta = Shape::spread(static_cast<Sum<T>>(plan.beta));
  T* out = plan.out.row<T>(plan.out_rows ? plan.out_rows[row] : row) + first_output;
  const T* bias = nullptr;
  if (plan.bias.rows > 0) bias = plan.bias.row<T>(plan.bias.rows > 1 ? row : 0) + first_output;
  SL_UNROLL
  for (int i = 0; i < Shape::kSize; ++i) {
    const auto product = alpha * sums[i];
    tile.write(out, i, bias ? multiply_add(beta, tile.read(bias, i), product) : product);
  }
}

}  // namespace sl::cpu::SL_ISA
