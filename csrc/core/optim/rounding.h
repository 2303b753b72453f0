// Stochastic rounding of a 16-bit weight. Rounding to the nearest would lose every update that is
// less than half the gap between neighbours. Its twin is sparse_linear/_core/rounding.py.
#pragma once

#include "core/element.h"

namespace sl {

SL_INLINE uint32_t scramble(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x7FEB352DU;
  bits = (bits ^ (bits >> 15)) * 0x846CA68BU;
  return bits ^ (bits >> 16);
}

// A float32 count sticks at 2^24, as PyTorch's does. With it the random bits would stop changing,
// so the count of a 16-bit weight goes back a little instead.
SL_INLINE float count_after_step(float count, bool is_rounded) {
  return is_rounded && count >= 0x1p24F ? 0x1p24F - 0x1p16F : count + 1;
}

// The random bits depend only on the step and the position, so every run gives the same result.
class Rounding {
 public:
  SL_INLINE explicit Rounding(uint32_t step) : key_(scramble(step)) {}

  // One of the two values of type T around x, with odds that make x the mean.
  template <class T>
  SL_INLINE Sum<T> to(Sum<T> x, int64_t position) const {
    if constexpr (std::is_floating_point_v<T>) {
      return x;
    } else {
      constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
      constexpr uint32_t kDropped = kIsFloat16 ? 0x1FFF : 0xFFFF;
      const uint32_t noise = scramble(static_cast<uint32_t>(position) + key_) & kDropped;
      const auto bits = bit_cast<uint32_t>(x);
      const uint32_t magnitude = bits & 0x7FFFFFFF;
      // Subnormal float16 values are as far apart as those just above 2^-14.
      const float lift = kIsFloat16 && magnitude < 0x38800000 ? 0x1p-14F : 0;
      const auto lifted = bit_cast<uint32_t>(bit_cast<float>(magnitude) + lift);
      const auto rounded = bit_cast<uint32_t>(bit_cast<float>((lifted + noise) & ~kDropped) - lift);
      return bit_cast<float>(magnitude < 0x7F800000 ? (bits & 0x80000000) | rounded : bits);
    }
  }

 private:
  uint32_t key_;
};

}  // namespace sl
