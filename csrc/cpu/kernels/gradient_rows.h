// How an update comes by the rows of its gradient: they are in memory, or it sums each in turn.
#pragma once

#include "cpu/base/system.h"
#include "cpu/kernels/table.h"

namespace sl::cpu::SL_ISA {

// Writes the row at a position of the gradient to the first row of plan.gradient.values.
using SumColumn = void (*)(const UpdatePlan& plan, int64_t position);
SumColumn sum_column_for(const Matrix& upstream);

template <class T>
class GradientRows {
 public:
  SL_INLINE explicit GradientRows(const UpdatePlan& plan)
      : plan_(plan),
        values_(plan.gradient.values),
        first_row_(plan.first_row),
        sum_(plan.columns == nullptr ? nullptr : sum_column_for(plan.upstream)) {}

  // The result is good until the next call.
  SL_INLINE const T* at(int64_t position, int64_t row) const {
    if (sum_ == nullptr) return values_.row<T>(first_row_ < 0 ? position : row - first_row_);
    sum_(plan_, position);
    return values_.row<T>(0);
  }

 private:
  const UpdatePlan& plan_;
  Matrix values_;
  int64_t first_row_;
  SumColumn sum_;
};

}  // namespace sl::cpu::SL_ISA
