// What is not standard C++, for GCC, Clang, MSVC and nvcc. Vectors are in cpu/simd/lanes.h.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define SL_MSVC
#define SL_HOST_INLINE __forceinline
#define SL_NEVER_INLINE inline __declspec(noinline)
#define SL_FLATTEN
#define SL_APART __declspec(noinline)
#define SL_ALWAYS_INLINE
#else
#define SL_HOST_INLINE inline __attribute__((always_inline))
#define SL_NEVER_INLINE inline __attribute__((noinline, cold))
// Inlines everything that a function calls, lambdas included.
#define SL_FLATTEN __attribute__((flatten))
// For a hot loop, which then has the registers to itself.
#define SL_APART __attribute__((noinline, flatten))
// For a lambda.
#define SL_ALWAYS_INLINE __attribute__((always_inline))
#endif

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define SL_INLINE __host__ __device__ __forceinline__
#else
#define SL_INLINE SL_HOST_INLINE
#endif

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#ifdef __CUDA_ARCH__
#define SL_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__) || defined(SL_MSVC)
#define SL_UNROLL
#else
#define SL_UNROLL _Pragma("GCC unroll 16")
#endif

// For a device loop that mostly runs once, where unrolling only costs registers.
#ifdef __CUDA_ARCH__
#define SL_ROLLED _Pragma("unroll 1")
#else
#define SL_ROLLED
#endif

#ifdef __SANITIZE_ADDRESS__
#define SL_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SL_ADDRESS_SANITIZER
#endif
#endif

namespace sl {

// It takes an integer because the address may be invalid: a prefetch never faults.
template <int kCacheLevel, bool kToWrite>
SL_HOST_INLINE void prefetch_into(uintptr_t address) {
  const auto* line = reinterpret_cast<const char*>(address);  // NOLINT(performance-no-int-to-ptr)
#ifndef SL_MSVC
  __builtin_prefetch(line, kToWrite, 4 - kCacheLevel);
  __asm__ volatile("");  // or GCC finds that a function which only prefetches does nothing
#elif defined(_M_X64)
  _mm_prefetch(line, kCacheLevel == 1 ? _MM_HINT_T0 : _MM_HINT_T1);
#else
  __prefetch(line);
#endif
}

// Into the L2 cache, which can wait for several times as many lines at once as the L1.
SL_HOST_INLINE void prefetch(uintptr_t address) { prefetch_into<2, false>(address); }

// Into the L1 cache, for a line that is in the L2 already or soon will be.
SL_HOST_INLINE void prefetch_near(uintptr_t address) { prefetch_into<1, false>(address); }

// Takes a line from the core that has it.
SL_HOST_INLINE void prefetch_to_write(uintptr_t address) { prefetch_into<1, true>(address); }

// Another thread may be writing to the caller's arrays, so an index must not be read a second
// time between its check and its use.
template <class T>
SL_INLINE T read_once(const T& source) {
  return *static_cast<const volatile T*>(&source);
}

template <class To, class From>
SL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

}  // namespace sl
