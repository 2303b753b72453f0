// Everything that is not standard C++, in one place. GCC, Clang and nvcc understand these; on
// Windows, use Clang, since the kernels rely on its vector types.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define SL_INLINE __host__ __device__ __forceinline__
#else
#define SL_INLINE inline __attribute__((always_inline))
#endif

#define SL_NEVER_INLINE inline __attribute__((noinline, cold))

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#if defined(__CUDA_ARCH__) || defined(__clang__)
#define SL_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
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

// Inlines everything that a function calls, lambdas included.
#define SL_FLATTEN __attribute__((flatten))

// Makes a type a vector with element-wise arithmetic operators and subscripts.
#define SL_VECTOR(bytes) __attribute__((vector_size(bytes)))

#define SL_CPU_SUPPORTS(feature) (__builtin_cpu_supports(feature) != 0)

#ifdef __SANITIZE_ADDRESS__
#define SL_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SL_ADDRESS_SANITIZER
#endif
#endif

namespace sl {

// These take an integer because the address may be invalid: a prefetch never faults. Without the
// empty statement, GCC finds that a function which only prefetches does nothing, and drops it.
// NOLINTBEGIN(performance-no-int-to-ptr)

// Into the L2 cache, which can wait for several times as many lines at once as the L1.
inline __attribute__((always_inline)) void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  asm volatile("");
}

// Into the L1 cache, for a line that is in the L2 already or soon will be.
inline __attribute__((always_inline)) void prefetch_near(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
  asm volatile("");
}

// Takes a line from the core that has it.
inline __attribute__((always_inline)) void prefetch_to_write(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
  asm volatile("");
}
// NOLINTEND(performance-no-int-to-ptr)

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
