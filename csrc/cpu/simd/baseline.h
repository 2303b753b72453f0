// Portable 16-byte vectors, which compile to SSE2 on x86-64 and to NEON on aarch64.
// Every header in this folder defines the same names; kernels/vector.h describes them.
#pragma once

#include <cmath>
#include <cstring>

#include "core/element.h"
#include "cpu/base/range.h"
#include "cpu/simd/lanes.h"

namespace sl::cpu::baseline {

using Floats = SL_LANES(float, 16);
using Doubles = SL_LANES(double, 16);

struct FirstLanes {
  int count;
};

template <class T>
SL_INLINE FirstLanes first_lanes(int count) {
  return {count};
}

SL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
SL_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }
SL_INLINE float multiply_add(float a, float b, float c) { return a * b + c; }
SL_INLINE double multiply_add(double a, double b, double c) { return a * b + c; }

SL_INLINE Floats square_root(Floats v) {
  return Floats{std::sqrt(v[0]), std::sqrt(v[1]), std::sqrt(v[2]), std::sqrt(v[3])};
}
SL_INLINE Doubles square_root(Doubles v) { return Doubles{std::sqrt(v[0]), std::sqrt(v[1])}; }

SL_INLINE float sum_lanes(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
SL_INLINE double sum_lanes(Doubles v) { return v[0] + v[1]; }

template <class T>
SL_INLINE Floats load(const T* p) {
  return Floats{widen(p[0]), widen(p[1]), widen(p[2]), widen(p[3])};
}
SL_INLINE Doubles load(const double* p) { return Doubles{p[0], p[1]}; }

template <class T>
SL_INLINE Floats load(const T* p, FirstLanes lanes) {
  if (lanes.count == 4) return load(p);
  return Floats{widen(p[0]), lanes.count > 1 ? widen(p[1]) : 0, lanes.count > 2 ? widen(p[2]) : 0};
}
SL_INLINE Doubles load(const double* p, FirstLanes lanes) {
  return Doubles{p[0], lanes.count > 1 ? p[1] : 0};
}

template <class T, class Vector>
SL_INLINE void store(T* p, Vector v, FirstLanes lanes) {
  for (int lane = 0; lane < lanes.count; ++lane) p[lane] = narrow<T>(v[lane]);
}

template <class T>
SL_INLINE void store(T* p, Floats v) {
  store(p, v, FirstLanes{4});
}
SL_INLINE void store(float* p, Floats v) { std::memcpy(p, &v, sizeof v); }
SL_INLINE void store(double* p, Doubles v) { std::memcpy(p, &v, sizeof v); }

template <int kCount>
SL_INLINE Floats load_short(const float* p) {
  return load(p, FirstLanes{kCount});
}
template <int kCount>
SL_INLINE void store_short(float* p, Floats v) {
  store(p, v, FirstLanes{kCount});
}

template <class T, class Vector>
SL_INLINE void stream(T* p, Vector v) {
  store(p, v);
}
SL_INLINE void finish_streaming() {}

SL_INLINE uint64_t top_bits(const uint8_t* bytes) {
  uint64_t bits = 0;
  for (int64_t i = 0; i < 64; i += 8) {
    uint64_t eight = 0;
    std::memcpy(&eight, bytes + i, sizeof(eight));
    // The product has each byte's bit in its own place of the top byte.
    bits |= (eight & 0x8080808080808080) * 0x0002040810204081 >> 56 << i;
  }
  return bits;
}

SL_INLINE int keep_within(Range range, const int32_t* columns, const float* values, float factor,
                          int count, int32_t* kept_places, float* kept_values) {
  int kept = 0;
  for (int lane = 0; lane < count; ++lane) {
    const int64_t column = read_once(columns[lane]);
    kept_places[kept] = static_cast<int32_t>(column - range.begin);
    kept_values[kept] = values[lane] * factor;
    kept += static_cast<int>(range.contains(column));
  }
  return kept;
}

}  // namespace sl::cpu::baseline
