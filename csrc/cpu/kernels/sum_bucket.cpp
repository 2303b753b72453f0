// The weight gradient of a narrow layer, for one bucket: sums[slot] += value * upstream[row], in
// stored order. The sums are whole vectors in the core's cache until they are rounded and written.
#include <cstring>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {
namespace {

template <class T, class Shape>
void sum_bucket_typed(const BucketSums plan, const Bucket bucket, Shape tile) {
  using Sums = typename Shape::Sums;
  const auto* entries = static_cast<const Entry<T>*>(bucket.entries);
  auto* sums = static_cast<Sums*>(plan.scratch);
  std::memset(plan.scratch, 0, bucket.distinct * sizeof(Sums));
  for (int64_t k = 0; k < bucket.size; ++k) {
    Sums& sum = sums[bucket.slots[k]];
    const auto value = Shape::spread(widen(entries[k].value));
    const T* upstream = plan.upstream.row<T>(entries[k].row);
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i) {
      sum.v[i] = add_term(value, tile.read(upstream, i), sum.v[i]);
    }
  }
  const auto alpha = Shape::spread(static_cast<Sum<T>>(plan.alpha));
  for (int64_t slot = 0; slot < bucket.distinct; ++slot) {
    T* out = plan.out.row<T>(plan.is_dense ? bucket.columns[slot] : bucket.distinct_before + slot);
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i) tile.write(out, i, alpha * sums[slot].v[i]);
  }
}

}  // namespace

void sum_bucket(const BucketSums& plan, const Bucket& bucket) {
  with_real_type(plan.out.type, [&]<class T>(T) {
    constexpr int kMostVectors = kNarrowSumBytes / sizeof(Vector<T>);
    with_tile<T, kMostVectors>(plan.out.width,
                               [&](auto tile) { sum_bucket_typed<T>(plan, bucket, tile); });
  });
}

}  // namespace sl::cpu::SL_ISA
