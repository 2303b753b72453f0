#pragma once

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

// One row of the output, from `first_output` on. Writing scales sums, adds the bias, and rounds
// once.
template <class T>
class Result {
 public:
  SL_INLINE Result(const ForwardPlan& plan, int64_t row, int64_t first_output)
      : alpha_(static_cast<Sum<T>>(plan.alpha)),
        beta_(static_cast<Sum<T>>(plan.beta)),
        out_(plan.out.row<T>(plan.out_row(row)) + first_output) {
    if (plan.bias.rows > 0) bias_ = plan.bias.row<T>(plan.bias.rows > 1 ? row : 0) + first_output;
  }

  template <class Shape>
  SL_INLINE void write(int64_t at, const Shape& tile, const typename Shape::Value* sums) const {
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i) {
      auto value = Shape::spread(alpha_) * sums[i];
      if (bias_) value = multiply_add(Shape::spread(beta_), tile.read(bias_ + at, i), value);
      tile.write(out_ + at, i, value);
    }
  }

  SL_INLINE void write_whole(int64_t at, Vector<T> sum, bool bypasses_cache) const {
    auto value = broadcast(alpha_) * sum;
    if (bias_) value = multiply_add(broadcast(beta_), load(bias_ + at), value);
    return bypasses_cache ? stream(out_ + at, value) : store(out_ + at, value);
  }

 private:
  Sum<T> alpha_;
  Sum<T> beta_;
  T* out_;
  const T* bias_ = nullptr;
};

}  // namespace sl::cpu::SL_ISA
