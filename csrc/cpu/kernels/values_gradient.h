// One dot product for each stored entry. Entries are independent, so a range may begin and end in
// the middle of a row.
#pragma once

#include <algorithm>

#include "cpu/kernels/dot.h"
#include "cpu/kernels/table.h"

namespace sl::cpu::SL_ISA {

template <class T, class Index>
bool values_gradient_typed(const ValuesGradientPlan& plan, Range entries) {
  constexpr int64_t kPrefetchDistance = 8;
  const Rows x = plan.x;
  const Matrix weight = plan.weight;
  const auto* indices = x.indices.as<Index>();
  const T* bias = plan.bias.as<T>();
  const auto alpha = static_cast<Sum<T>>(plan.alpha);
  const int64_t prefetch_bytes = std::min(weight.row_bytes(), 8 * kCacheLine);

  int64_t row = row_of_entry(x, entries.begin);
  for (int64_t k = entries.begin; k < entries.end; ++k) {
    while (x.offsets[row + 1] <= k) ++row;
    const int64_t column = read_once(indices[k]);
    if (!in_range(column, x.features)) [[unlikely]]
      return false;
    if (k + kPrefetchDistance < entries.end) {
      prefetch_row(weight.row<T>(0), indices[k + kPrefetchDistance], weight.width, prefetch_bytes);
    }
    Sum<T> sum = 0;
    if (weight.width > 0) {
      sum = alpha * dot(plan.upstream.row<T>(row), weight.row<T>(column), weight.width);
    }
    if (bias != nullptr) sum += widen(bias[column]);
    plan.out.as<T>()[k] = narrow<T>(sum);
  }
  return true;
}

inline bool values_gradient(const ValuesGradientPlan& plan, Range entries) {
  return with_real_type(plan.out.type, [&]<class T>(T) {
    return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
      return values_gradient_typed<T, Index>(plan, entries);
    });
  });
}

}  // namespace sl::cpu::SL_ISA
