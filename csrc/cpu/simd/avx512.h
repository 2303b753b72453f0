// 64-byte vectors for AVX-512 F, BW, DQ and VL.
#pragma once

#include "cpu/simd/x86.h"

namespace sl::cpu::avx512 {

using Floats = SL_LANES(float, 64);
using Doubles = SL_LANES(double, 64);

struct FirstLanes {
  __mmask16 mask;
};

// The unmasked forms of some intrinsics draw false warnings from GCC 12.
inline constexpr __mmask16 kAll = 0xFFFF;

template <class T>
SL_INLINE FirstLanes first_lanes(int count) {
  return {static_cast<__mmask16>((1U << count) - 1)};
}

SL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
SL_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }

SL_INLINE Floats square_root(Floats v) { return _mm512_maskz_sqrt_ps(kAll, v); }
SL_INLINE Doubles square_root(Doubles v) { return _mm512_maskz_sqrt_pd(0xFF, v); }

SL_INLINE float sum_lanes(Floats v) {
  return sum_lanes(_mm256_add_ps(_mm512_maskz_extractf32x8_ps(0xFF, v, 0),
                                 _mm512_maskz_extractf32x8_ps(0xFF, v, 1)));
}
SL_INLINE double sum_lanes(Doubles v) {
  return sum_lanes(_mm256_add_pd(_mm512_maskz_extractf64x4_pd(0xF, v, 0),
                                 _mm512_maskz_extractf64x4_pd(0xF, v, 1)));
}

SL_INLINE Floats unpack(Float16 /*type*/, __m256i bits) {
  return _mm512_maskz_cvtph_ps(kAll, bits);
}
SL_INLINE Floats unpack(BFloat16 /*type*/, __m256i bits) {
  return _mm512_castsi512_ps(
      _mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, bits), 16));
}

SL_INLINE __m256i pack(Float16 /*type*/, Floats v) {
  return _mm512_maskz_cvtps_ph(kAll, v, _MM_FROUND_TO_NEAREST_INT);
}
SL_INLINE __m256i pack(BFloat16 /*type*/, Floats v) {
  // As narrow<BFloat16>.
  const __m512i bits = _mm512_castps_si512(v);
  const __m512i is_odd =
      _mm512_and_si512(_mm512_maskz_srli_epi32(kAll, bits, 16), _mm512_set1_epi32(1));
  const __m512i sum = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), is_odd);
  const __mmask16 is_number = _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q);
  const __m512i words = _mm512_mask_srli_epi32(_mm512_set1_epi32(0x7FC0), is_number, sum, 16);
  return _mm512_maskz_cvtepi32_epi16(kAll, words);
}

SL_INLINE Floats load(const float* p) { return _mm512_loadu_ps(p); }
SL_INLINE Doubles load(const double* p) { return _mm512_loadu_pd(p); }
template <class Half>
SL_INLINE Floats load(const Half* p) {
  return unpack(Half{}, _mm256_loadu_epi16(p));
}

SL_INLINE Floats load(const float* p, FirstLanes lanes) {
  return _mm512_maskz_loadu_ps(lanes.mask, p);
}
SL_INLINE Doubles load(const double* p, FirstLanes lanes) {
  return _mm512_maskz_loadu_pd(static_cast<__mmask8>(lanes.mask), p);
}
template <class Half>
SL_INLINE Floats load(const Half* p, FirstLanes lanes) {
  return unpack(Half{}, _mm256_maskz_loadu_epi16(lanes.mask, p));
}

SL_INLINE Floats unpack(int8_t /*type*/, __m128i bytes) {
  return _mm512_maskz_cvtepi32_ps(kAll, _mm512_maskz_cvtepi8_epi32(kAll, bytes));
}
SL_INLINE Floats load(const int8_t* p) { return unpack(int8_t{}, _mm_loadu_epi8(p)); }
SL_INLINE Floats load(const int8_t* p, FirstLanes lanes) {
  return unpack(int8_t{}, _mm_maskz_loadu_epi8(lanes.mask, p));
}

SL_INLINE void store(float* p, Floats v) { _mm512_storeu_ps(p, v); }
SL_INLINE void store(double* p, Doubles v) { _mm512_storeu_pd(p, v); }
template <class Half>
SL_INLINE void store(Half* p, Floats v) {
  _mm256_storeu_epi16(p, pack(Half{}, v));
}

SL_INLINE void stream(float* p, Floats v) { _mm512_stream_ps(p, v); }
SL_INLINE void stream(double* p, Doubles v) { _mm512_stream_pd(p, v); }
template <class Half>
SL_INLINE void stream(Half* p, Floats v) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(p), pack(Half{}, v));
}

SL_INLINE void store(float* p, Floats v, FirstLanes lanes) {
  _mm512_mask_storeu_ps(p, lanes.mask, v);
}
SL_INLINE void store(double* p, Doubles v, FirstLanes lanes) {
  _mm512_mask_storeu_pd(p, static_cast<__mmask8>(lanes.mask), v);
}
template <class Half>
SL_INLINE void store(Half* p, Floats v, FirstLanes lanes) {
  _mm256_mask_storeu_epi16(p, lanes.mask, pack(Half{}, v));
}

SL_INLINE FirstLanes without_blanks(FirstLanes lanes, Floats v) {
  return {_mm512_mask_cmpneq_epi32_mask(lanes.mask, _mm512_castps_si512(v),
                                        _mm512_castps_si512(_mm512_set1_ps(-0.0F)))};
}
SL_INLINE FirstLanes without_blanks(FirstLanes lanes, Doubles v) {
  return {_mm512_mask_cmpneq_epi64_mask(static_cast<__mmask8>(lanes.mask), _mm512_castpd_si512(v),
                                        _mm512_castpd_si512(_mm512_set1_pd(-0.0)))};
}

SL_INLINE uint64_t top_bits(const uint8_t* bytes) {
  return _mm512_movepi8_mask(_mm512_loadu_si512(bytes));
}

SL_INLINE int keep_within(Range range, const int32_t* columns, const float* values, float factor,
                          int count, int32_t* kept_places, float* kept_values) {
  const __mmask16 lanes = first_lanes<float>(count).mask;
  const __m512i all = _mm512_maskz_loadu_epi32(lanes, columns);
  const __m512i places = _mm512_sub_epi32(all, _mm512_set1_epi32(static_cast<int>(range.begin)));
  const __mmask16 kept = _mm512_mask_cmplt_epu32_mask(
      lanes, places, _mm512_set1_epi32(static_cast<int>(range.size())));
  _mm512_storeu_si512(kept_places, _mm512_maskz_compress_epi32(kept, places));
  store(kept_values, _mm512_maskz_compress_ps(kept, load(values, {lanes}) * factor));
  return std::popcount(kept);
}

}  // namespace sl::cpu::avx512
