// As scatter.cpp, for narrow float32 rows and int32 indices in any order. A thread sieves out its
// entries with vectors, and adds them in one loop that no end of a row interrupts.
#include <algorithm>
#include <utility>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {
namespace {

template <class Shape>
SL_APART int64_t sieve_tile(const ScatterPlan plan, Range columns, Shape tile) {
  constexpr int64_t kChunk = 1024;
  constexpr int64_t kStep = kLanes<float>;
  constexpr bool kIsScalar = Shape::kElements == 1;
  const Rows& x = plan.x;
  const int64_t width = kIsScalar ? 1 : plan.out.width;
  int32_t kept_columns[kChunk + kStep];
  float kept_values[kChunk + kStep];
  float sources[kChunk + kStep];  // the row's upstream gradient, or the bits of the row's number

  const auto add_kept = [&](int64_t count) SL_ALWAYS_INLINE {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = kept_columns[i] - plan.first_column;
      const float* source =
          kIsScalar ? &sources[i] : plan.upstream.row<float>(sl::bit_cast<int32_t>(sources[i]));
      typename Shape::Sums upstream;
      SL_UNROLL
      for (int j = 0; j < Shape::kSize; ++j) upstream.v[j] = tile.read(source, j);
      add_scaled(tile, plan.out.row<float>(0) + place * width, kept_values[i], upstream);
    }
    for (int64_t i = 0; plan.marks != nullptr && i < count; ++i)
      plan.marks[kept_columns[i] - plan.first_column] = 1;
    return count;
  };

  int64_t added = 0;
  int64_t count = 0;
  for (int64_t row = 0; row < x.count; ++row) {
    const float source = kIsScalar ? plan.upstream.row<float>(0)[row]
                                   : sl::bit_cast<float>(static_cast<int32_t>(row));
    for (int64_t k = x.offsets[row], end = x.offsets[row + 1]; k < end; k += kStep) {
      std::fill_n(sources + count, kStep, source);
      count += keep_within(columns, x.indices.as<int32_t>() + k, x.values.as<float>() + k,
                           static_cast<int>(std::min(end - k, kStep)), kept_columns + count,
                           kept_values + count);
      if (count >= kChunk) [[unlikely]]
        added += add_kept(std::exchange(count, 0));
    }
  }
  return added + add_kept(count);
}

}  // namespace

int64_t sieve(const ScatterPlan& plan, Range columns) {
  return with_tile<float, kSievedBytes / sizeof(Floats)>(
      plan.out.width, [&](auto tile) { return sieve_tile(plan, columns, tile); });
}

}  // namespace sl::cpu::SL_ISA
