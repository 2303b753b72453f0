// What the AVX2 and AVX-512 vectors share.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "core/element.h"
#include "cpu/base/range.h"
#include "cpu/simd/lanes.h"

namespace sl::cpu::SL_ISA {

SL_INLINE float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
SL_INLINE double multiply_add(double a, double b, double c) { return std::fma(a, b, c); }

using FourFloats = SL_LANES(float, 16);
using EightFloats = SL_LANES(float, 32);

SL_INLINE FourFloats multiply_add(FourFloats a, FourFloats b, FourFloats c) {
  return _mm_fmadd_ps(a, b, c);
}
SL_INLINE EightFloats multiply_add(EightFloats a, EightFloats b, EightFloats c) {
  return _mm256_fmadd_ps(a, b, c);
}

SL_INLINE FourFloats square_root(FourFloats v) { return _mm_sqrt_ps(v); }
SL_INLINE EightFloats square_root(EightFloats v) { return _mm256_sqrt_ps(v); }

template <int kCount>
SL_INLINE auto load_short(const float* p) {
  if constexpr (kCount == 2) {
    return FourFloats(_mm_castsi128_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
  } else if constexpr (kCount == 4) {
    return FourFloats(_mm_loadu_ps(p));
  } else {
    return EightFloats(_mm256_loadu_ps(p));
  }
}

template <int kCount, class Vector>
SL_INLINE void store_short(float* p, Vector v) {
  std::memcpy(p, &v, kCount * sizeof(float));
}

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
