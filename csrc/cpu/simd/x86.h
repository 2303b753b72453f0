// What the AVX2 and AVX-512 vectors share.
#pragma once

#include <immintrin.h>

#include <cmath>

#include "core/element.h"

namespace sl::cpu::SL_ISA {

SL_INLINE float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
SL_INLINE double multiply_add(double a, double b, double c) { return std::fma(a, b, c); }

SL_INLINE float sum_lanes(__m256 v) {
  const __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  const __m128 quarter = half + _mm_movehl_ps(half, half);
  return quarter[0] + quarter[1];
}

SL_INLINE double sum_lanes(__m256d v) {
  const __m128d half = _mm256_castpd256_pd128(v) + _mm256_extractf128_pd(v, 1);
  return half[0] + half[1];
}

SL_INLINE void finish_streaming() { _mm_sfence(); }

// narrow<BFloat16> in every lane; the result is in the low half of each 32-bit word.
template <class Words, class Vector>
SL_INLINE Words round_to_bfloat16(Vector v) {
  const auto bits = bit_cast<Words>(v);
  const Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? Words{} + 0x7FC0 : rounded;
}

}  // namespace sl::cpu::SL_ISA
