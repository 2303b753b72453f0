// The loop for a rule that keeps one number a row: a pass to measure the row, and one to move it.
#pragma once

#include <algorithm>

#include "cpu/base/range.h"
#include "cpu/kernels/elements.h"
#include "cpu/kernels/gradient_rows.h"

namespace sl::cpu::SL_ISA {

template <class T, class Kind>
SL_INLINE Sum<T> mean_square_slope(const Kind& rule, const T* gradient, const T* weight,
                                   int64_t width) {
  Vector<T> sums{};
  int64_t i = 0;
  for (; i + kLanes<T> <= width; i += kLanes<T>) {
    const auto part = slope(load(gradient + i), rule.sign, load(weight + i), rule.decay);
    sums += part * part;
  }
  Sum<T> sum = sum_lanes(sums);
  for (; i < width; ++i) {
    const auto part = slope(widen(gradient[i]), rule.sign, widen(weight[i]), rule.decay);
    sum += part * part;
  }
  return sum / static_cast<Sum<T>>(width);
}

template <class T, class Kind>
SL_FLATTEN void update_rowwise(const UpdatePlan& plan, const Kind given, Range part) {
  constexpr int64_t kSumsAhead = 32;
  const Update op = plan;
  const GradientRows<T> gradients(plan);
  const Matrix& weight = op.tensors.weight;
  const Elements<T, KeptMoments{}> elements(op.tensors, op.step);
  auto* const sums = static_cast<Sum<T>*>(op.tensors.second);
  const auto* row_ids = op.gradient.row_ids.as<int64_t>();
  const int64_t touched = op.gradient.row_ids.size;
  const bool is_dense = plan.is_dense();
  const auto row_at = [&](int64_t k) { return is_dense ? k : read_once(row_ids[k]); };
  const auto update_row = [&](int64_t row, const T* gradient, const Kind& rule, Later later) {
    const Sum<T> mean = mean_square_slope(rule, gradient, weight.row<T>(row), weight.width);
    const auto for_row = rule.for_row(sums[row], mean, SquareRoot{});
    elements.change(row * weight.width, weight.width, later,
                    [&](auto& x, auto read) { for_row.step(x, read(gradient), SquareRoot{}); });
  };

  if (!op.every_row || is_dense) {
    for (int64_t k = part.begin; k < part.end; ++k) {
      const int64_t row = row_at(k);
      prefetch(row_address(sums, row_at(std::min(k + kSumsAhead, part.end - 1)), 1));
      const Later later = elements.later(k, part.end, row_at);
      if (in_range(row, weight.rows)) update_row(row, gradients.at(k, row), given, later);
    }
    return;
  }
  Kind with_no_gradient = given;
  with_no_gradient.sign = 0;  // so any row will do for one
  int64_t k = std::lower_bound(row_ids, row_ids + touched, part.begin) - row_ids;
  for (int64_t row = part.begin; row < part.end; ++row) {
    const bool is_touched = k < touched && row_at(k) == row;
    const T* gradient = is_touched ? gradients.at(k++, row) : weight.row<T>(row);
    update_row(row, gradient, is_touched ? given : with_no_gradient,
               elements.later(row * weight.width));
  }
}

}  // namespace sl::cpu::SL_ISA
