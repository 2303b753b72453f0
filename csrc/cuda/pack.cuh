// Adjacent elements that a lane moves with one instruction, and sums across lanes.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/element.h"
#include "cuda/launch.cuh"

namespace sl::cuda {

template <class T, int kSize>
struct alignas(sizeof(T) * kSize < kMostPackBytes ? sizeof(T) * kSize : kMostPackBytes) Pack {
  T v[kSize];
};

template <int kSize, class T>
SL_INLINE Pack<T, kSize>& pack_at(T* address) {
  return *reinterpret_cast<Pack<T, kSize>*>(address);
}

template <class T, int kSize>
SL_INLINE void operator+=(Pack<T, kSize>& sums, Pack<T, kSize> terms) {
  SL_UNROLL
  for (int i = 0; i < kSize; ++i) sums.v[i] += terms.v[i];
}

SL_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
SL_INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// Sums over the lanes whose numbers differ only in bits `from` up to `to`, and gives each the
// total. The whole warp must call this together.
template <class T, int kSize>
__device__ __forceinline__ void sum_across_lanes(Pack<T, kSize>& sums, int from, int to) {
  for (int bit = from; bit < to; ++bit) {
    SL_UNROLL
    for (int i = 0; i < kSize; ++i) sums.v[i] += __shfl_xor_sync(0xFFFFFFFF, sums.v[i], 1 << bit);
  }
}

template <class T, int kSize, class Body>
void with_pack_up_to(int size, const Body& body) {
  if constexpr (kSize > 1) {
    if (size < kSize) return with_pack_up_to<T, kSize / 2>(size, body);
  }
  body(Pack<T, kSize>{});
}

// Calls `body` with a Pack of that type and size.
template <class Body>
void with_pack(Type type, int size, const Body& body) {
  with_real_type(type, [&](auto zero) {
    using T = decltype(zero);
    with_pack_up_to<T, kMostPackBytes / sizeof(T)>(size, body);
  });
}

}  // namespace sl::cuda
