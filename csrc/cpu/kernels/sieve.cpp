// As scatter.cpp, for narrow float32 rows and int32 indices in any order. A thread sieves out its
// entries with vectors, and adds them in one loop that no end of a row interrupts.
#include <algorithm>
#include <bit>
#include <utility>

#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {
namespace {

// In pieces that do not overlap, since a load must wait long for a store that covers part of it.
template <int kWidth>
SL_INLINE void add_scaled(float* target, float scale, const float* source) {
  if constexpr (kWidth == 1) {
    *target = multiply_add(scale, *source, *target);
  } else if constexpr (kWidth > 1) {
    constexpr int kPiece = std::min<int>(std::bit_floor(unsigned{kWidth}), kLanes<float>);
    const Tile<float, 1, kPiece> piece(kPiece);
    piece.write(target, 0,
                multiply_add(piece.spread(scale), piece.read(source, 0), piece.read(target, 0)));
    add_scaled<kWidth - kPiece>(target + kPiece, scale, source + kPiece);
  }
}

template <int kWidth>
SL_APART int64_t sieve_rows(const ScatterPlan plan, Range columns) {
  constexpr int64_t kChunk = 1024;
  constexpr int64_t kStep = kLanes<float>;
  const Rows& x = plan.x;
  const auto* upstream = plan.upstream.row<float>(0);
  int32_t kept_columns[kChunk + kStep];
  float kept_values[kChunk + kStep];
  float sources[kChunk + kStep];  // the row's upstream gradient, or the bits of the row's number

  const auto add_kept = [&](int64_t count) SL_ALWAYS_INLINE {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = kept_columns[i] - plan.first_column;
      const int64_t row = sl::bit_cast<int32_t>(sources[i]);
      add_scaled<kWidth>(plan.out.row<float>(0) + place * kWidth, kept_values[i],
                         kWidth == 1 ? &sources[i] : upstream + row * kWidth);
    }
    for (int64_t i = 0; plan.marks != nullptr && i < count; ++i)
      plan.mark(kept_columns[i] - plan.first_column);
    return count;
  };

  int64_t added = 0;
  int64_t count = 0;
  for (int64_t row = 0; row < x.count; ++row) {
    const float source =
        kWidth == 1 ? upstream[row] : sl::bit_cast<float>(static_cast<int32_t>(row));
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

template <int kWidth = kSievedBytes / sizeof(float)>
int64_t sieve_by_width(const ScatterPlan& plan, Range columns) {
  if constexpr (kWidth > 1) {
    if (plan.out.width < kWidth) return sieve_by_width<kWidth - 1>(plan, columns);
  }
  return sieve_rows<kWidth>(plan, columns);
}

}  // namespace

int64_t sieve(const ScatterPlan& plan, Range columns) { return sieve_by_width(plan, columns); }

}  // namespace sl::cpu::SL_ISA
