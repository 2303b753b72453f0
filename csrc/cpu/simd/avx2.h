// 32-byte vectors for AVX2 with FMA and F16C.
#pragma once

#include "cpu/simd/x86.h"

namespace sl::cpu::avx2 {

using Floats = SL_LANES(float, 32);
using Doubles = SL_LANES(double, 32);

// AVX2 masks whole 32-bit words, so an odd count of 16-bit elements moves its last one apart.
struct FirstLanes {
  __m256i words;
  __m128i last_half;
  int count;
};

template <class T>
SL_INLINE FirstLanes first_lanes(int count) {
  const int words = count * static_cast<int>(sizeof(T)) / 4;
  return {_mm256_cmpgt_epi32(_mm256_set1_epi32(words), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)),
          _mm_cmpeq_epi16(_mm_set1_epi16(static_cast<int16_t>(count - 1)),
                          _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7)),
          count};
}

SL_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }

SL_INLINE Doubles square_root(Doubles v) { return _mm256_sqrt_pd(v); }

SL_INLINE Floats unpack(Float16 /*type*/, __m128i bits) { return _mm256_cvtph_ps(bits); }
SL_INLINE Floats unpack(BFloat16 /*type*/, __m128i bits) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

SL_INLINE __m128i pack(Float16 /*type*/, Floats v) {
  return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}
SL_INLINE __m128i pack(BFloat16 /*type*/, Floats v) {
  // As narrow<BFloat16>.
  const __m256i bits = _mm256_castps_si256(v);
  const __m256i is_odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), is_odd);
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q));
  const __m256i words =
      _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(0x7FC0), is_nan);
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

SL_INLINE Floats load(const float* p) { return _mm256_loadu_ps(p); }
SL_INLINE Doubles load(const double* p) { return _mm256_loadu_pd(p); }
template <class Half>
SL_INLINE Floats load(const Half* p) {
  return unpack(Half{}, _mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
}

SL_INLINE Floats load(const float* p, const FirstLanes& lanes) {
  return _mm256_maskload_ps(p, lanes.words);
}
SL_INLINE Doubles load(const double* p, const FirstLanes& lanes) {
  return _mm256_maskload_pd(p, lanes.words);
}
template <class Half>
SL_INLINE Floats load(const Half* p, const FirstLanes& lanes) {
  const __m128i pairs =
      _mm_maskload_epi32(reinterpret_cast<const int*>(p), _mm256_castsi256_si128(lanes.words));
  const __m128i last = _mm_set1_epi16(static_cast<int16_t>(p[lanes.count - 1].bits));
  return unpack(Half{}, _mm_or_si128(pairs, _mm_and_si128(last, lanes.last_half)));
}

SL_INLINE Floats unpack(int8_t /*type*/, __m128i bytes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}
SL_INLINE Floats load(const int8_t* p) {
  return unpack(int8_t{}, _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)));
}

SL_INLINE void store(float* p, Floats v) { _mm256_storeu_ps(p, v); }
SL_INLINE void store(double* p, Doubles v) { _mm256_storeu_pd(p, v); }
template <class Half>
SL_INLINE void store(Half* p, Floats v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), pack(Half{}, v));
}

SL_INLINE void stream(float* p, Floats v) { _mm256_stream_ps(p, v); }
SL_INLINE void stream(double* p, Doubles v) { _mm256_stream_pd(p, v); }
template <class Half>
SL_INLINE void stream(Half* p, Floats v) {
  _mm_stream_si128(reinterpret_cast<__m128i*>(p), pack(Half{}, v));
}

// Masked stores are microcoded on AMD processors, hence the plain ones.
template <class T, class Vector>
SL_INLINE void store(T* p, Vector v, const FirstLanes& lanes) {
  constexpr int kCount = sizeof v / sizeof v[0];
  if (lanes.count == kCount) return store(p, v);
  T all[kCount];
  store(all, v);
  SL_UNROLL
  for (int lane = 0; lane < kCount - 1; ++lane) {
    if (lane < lanes.count) p[lane] = all[lane];
  }
}

// For each set of lanes, their numbers, a byte each.
inline constexpr auto kLanesOfMask = [] {
  std::array<uint64_t, 256> table{};
  for (unsigned mask = 0; mask < table.size(); ++mask) {
    for (unsigned lane = 8; lane-- > 0;) {
      if ((mask >> lane & 1) != 0) table[mask] = table[mask] << 8 | lane;
    }
  }
  return table;
}();

SL_INLINE uint64_t top_bits(const uint8_t* bytes) {
  const auto half = [&](int i) -> uint64_t {
    const __m256i some = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes) + i);
    return static_cast<uint32_t>(_mm256_movemask_epi8(some));
  };
  return half(0) | half(1) << 32;
}

SL_INLINE int keep_within(Range range, const int32_t* columns, const float* values, float factor,
                          int count, int32_t* kept_places, float* kept_values) {
  const __m256i lanes = first_lanes<float>(count).words;
  const __m256i all = _mm256_maskload_epi32(columns, lanes);
  const __m256i begin = _mm256_set1_epi32(static_cast<int>(range.begin));
  const __m256i is_low = _mm256_cmpgt_epi32(begin, all);
  const __m256i is_below = _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(range.end)), all);
  const __m256i is_kept = _mm256_andnot_si256(is_low, _mm256_and_si256(is_below, lanes));
  const auto kept = static_cast<unsigned>(_mm256_movemask_ps(_mm256_castsi256_ps(is_kept)));
  const __m256i order =
      _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(&kLanesOfMask[kept])));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(kept_places),
                      _mm256_permutevar8x32_epi32(_mm256_sub_epi32(all, begin), order));
  store(kept_values,
        _mm256_permutevar8x32_ps(load(values, first_lanes<float>(count)) * factor, order));
  return std::popcount(kept);
}

}  // namespace sl::cpu::avx2
