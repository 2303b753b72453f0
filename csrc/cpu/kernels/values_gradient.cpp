// One dot product for each stored entry. Entries are independent, so a range may begin and end in
// the middle of a row.
#include <algorithm>

#include "cpu/kernels/dot.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/runs.h"

namespace sl::cpu::SL_ISA {
namespace {

template <class T, class Index, class Dot>
SL_APART bool values_gradient_typed(const ValuesGradientPlan plan, Range entries, Dot dot) {
  const Rows& x = plan.x;
  const Matrix& weight = plan.weight;
  const T* bias = plan.bias.as<T>();
  const auto alpha = static_cast<Sum<T>>(plan.alpha);

  int64_t k = entries.begin;
  for (int64_t row = row_of_entry(x, k); k < entries.end; ++row) {
    dot.hold(plan.upstream.row<T>(row));
    for (const int64_t end = std::min<int64_t>(x.offsets[row + 1], entries.end); k < end; ++k) {
      const int64_t column = column_at<Index>(x, k);
      if (!in_range(column, x.features)) [[unlikely]]
        return false;
      if (plan.prefetch_distance > 0) {
        const int64_t later = std::min(k + plan.prefetch_distance, x.nnz() - 1);
        prefetch_row(weight.row<T>(0), column_at<Index>(x, later), weight.width,
                     dot.fetched_bytes());
      }
      Sum<T> sum = alpha * dot.with(weight.row<T>(column));
      if (bias != nullptr) sum += widen(bias[column]);
      plan.out.as<T>()[k] = narrow<T>(sum);
    }
  }
  return true;
}

}  // namespace

bool values_gradient(const ValuesGradientPlan& plan, Range entries) {
  return with_real_type(plan.out.type, [&]<class T>(T) {
    return with_dot<T>(plan.weight.width, [&](auto dot) {
      return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
        return values_gradient_typed<T, Index>(plan, entries, dot);
      });
    });
  });
}

}  // namespace sl::cpu::SL_ISA
