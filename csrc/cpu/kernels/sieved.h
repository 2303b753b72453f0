// The entries that a thread sieves out of a batch of float32 values and int32 indices.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "cpu/kernels/table.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {

inline constexpr int64_t kSieveStep = kLanes<float>;

// Each thread reads the whole batch, much of which is still in another core's cache.
SL_INLINE void fetch_later_entries(const Rows& x, int64_t k) {
  constexpr int64_t kAhead = 1024;
  prefetch_near(row_address(x.indices.as<int32_t>(), k + kAhead, 1));
  prefetch_near(row_address(x.values.as<float>(), k + kAhead, 1));
}

template <bool kHasBlanks, class Value>
SL_INLINE Value finished(Value sum) {
  return kHasBlanks ? unblanked(sum) : sum;
}

// In pieces that do not overlap, since a load must wait long for a store that covers part of it.
template <int kWidth, bool kHasBlanks>
SL_INLINE void add_scaled(float* target, float scale, const float* source) {
  if constexpr (kWidth == 1) {
    *target = finished<kHasBlanks>(multiply_add(scale, *source, *target));
  } else if constexpr (kWidth > 1) {
    constexpr int kPiece = std::min<int>(std::bit_floor(unsigned{kWidth}), kLanes<float>);
    const Tile<float, 1, kPiece> piece(kPiece);
    const auto sum =
        multiply_add(piece.spread(scale), piece.read(source, 0), piece.read(target, 0));
    piece.write(target, 0, finished<kHasBlanks>(sum));
    add_scaled<kWidth - kPiece, kHasBlanks>(target + kPiece, scale, source + kPiece);
  }
}

// Some of a thread's entries, in stored order.
template <int kWidth>
struct Sieved {
  int32_t* places;  // the columns, counted from the thread's first
  float* values;    // for one output, already times the upstream gradient
  int32_t* rows;    // unused for one output
  int64_t room;     // each array has kSieveStep more

  template <bool kHasBlanks = false>
  SL_INLINE void add_to(float* target, int64_t i, const float* upstream) const {
    if constexpr (kWidth == 1) {
      *target = finished<kHasBlanks>(*target + values[i]);
    } else {
      add_scaled<kWidth, kHasBlanks>(target, values[i], upstream + int64_t{rows[i]} * kWidth);
    }
  }

  // Calls use(count) whenever it is full, and at the end. Returns the sum of what that returns.
  template <class Use>
  SL_INLINE int64_t fill(const Rows& x, const float* upstream, Range own, const Use& use) const {
    int64_t used = 0;
    int64_t count = 0;
    for (int64_t row = 0; row < x.count; ++row) {
      const float factor = kWidth == 1 ? upstream[row] : 1;
      for (int64_t k = x.offsets[row], end = x.offsets[row + 1]; k < end; k += kSieveStep) {
        fetch_later_entries(x, k);
        if constexpr (kWidth > 1) std::fill_n(rows + count, kSieveStep, static_cast<int32_t>(row));
        count += keep_within(own, x.indices.as<int32_t>() + k, x.values.as<float>() + k, factor,
                             static_cast<int>(std::min(end - k, kSieveStep)), places + count,
                             values + count);
        if (count >= room) [[unlikely]]
          used += use(std::exchange(count, 0));
      }
    }
    return used + use(count);
  }
};

}  // namespace sl::cpu::SL_ISA
