// What the AVX2 and AVX-512 vectors share.
#pragma once

#include <immintrin.h>

#include <cmath>

#include "core/element.h"
#include "cpu/simd/lanes.h"

namespace sl::cpu::SL_ISA {

SL_INLINE float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
SL_INLINE double multiply_add(double a, double b, double c) { return std::fma(a, b, c); }

SL_INLINE float sum_lanes(__m256 v) {
  const __m128 half = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  const __m128 quarter = _mm_add_ps(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(quarter) + _mm_cvtss_f32(_mm_movehdup_ps(quarter));
}

SL_INLINE double sum_lanes(__m256d v) {
  const __m128d half = _mm_add_pd(_mm256_castpd256_pd128(v), _mm256_extractf128_pd(v, 1));
  return _mm_cvtsd_f64(half) + _mm_cvtsd_f64(_mm_unpackhi_pd(half, half));
}

SL_INLINE void finish_streaming() { _mm_sfence(); }

}  // namespace sl::cpu::SL_ISA
