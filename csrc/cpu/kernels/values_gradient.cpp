// One dot product for each stored entry. Entries are independent, so a range may begin and end in
// the middle of a row.
#include <algorithm>

#include "cpu/kernels/dot.h"
#include "cpu/kernels/entry_points.h"

namespace sl::cpu::SL_ISA {
namespace {

// `product` gives the dot product of a row of the upstream gradient and one of the weight.
template <class T, class Index, class Product>
SL_APART bool values_gradient_typed(const ValuesGradientPlan plan, Range entries, Product product) {
  const Rows& x = plan.x;
  const Matrix& weight = plan.weight;
  const auto* indices = x.indices.as<Index>();
  const T* bias = plan.bias.as<T>();
  const auto alpha = static_cast<Sum<T>>(plan.alpha);
  const int64_t prefetch_bytes = std::min(weight.row_bytes(), 16 * kCacheLine);

  int64_t k = entries.begin;
  for (int64_t row = row_of_entry(x, k); k < entries.end; ++row) {
    const T* upstream = plan.upstream.row<T>(row);
    for (const int64_t end = std::min<int64_t>(x.offsets[row + 1], entries.end); k < end; ++k) {
      const int64_t column = read_once(indices[k]);
      if (!in_range(column, x.features)) [[unlikely]]
        return false;
      if (plan.prefetch_distance > 0) {
        const int64_t later = indices[std::min(k + plan.prefetch_distance, x.nnz() - 1)];
        prefetch_row(weight.row<T>(0), later, weight.width, prefetch_bytes);
      }
      Sum<T> sum = weight.width > 0 ? alpha * product(upstream, weight.row<T>(column)) : 0;
      if (bias != nullptr) sum += widen(bias[column]);
      plan.out.as<T>()[k] = narrow<T>(sum);
    }
  }
  return true;
}

// Adding up a vector's lanes would take longer than a few scalar products.
template <class T, class Index, int kWidth>
bool values_gradient_by_width(const ValuesGradientPlan& plan, Range entries) {
  if constexpr (kWidth == 0) {
    const int64_t width = plan.weight.width;
    return values_gradient_typed<T, Index>(
        plan, entries, [width](const T* a, const T* b) { return dot(a, b, width); });
  } else {
    return values_gradient_typed<T, Index>(plan, entries, [](const T* a, const T* b) {
      T sum = a[0] * b[0];
      SL_UNROLL
      for (int i = 1; i < kWidth; ++i) sum = multiply_add(a[i], b[i], sum);
      return sum;
    });
  }
}

}  // namespace

bool values_gradient(const ValuesGradientPlan& plan, Range entries) {
  return with_real_type(plan.out.type, [&]<class T>(T) {
    return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
      constexpr int kMostWidth = std::is_floating_point_v<T> ? 6 : 0;
      return with_width_if_narrow<kMostWidth>(plan.weight.width, [&]<int kWidth>(Count<kWidth>) {
        return values_gradient_by_width<T, Index, kWidth>(plan, entries);
      });
    });
  });
}

}  // namespace sl::cpu::SL_ISA
