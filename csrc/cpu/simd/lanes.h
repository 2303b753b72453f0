// SL_LANES(T, bytes) is a vector with arithmetic operators and subscripts. GCC and Clang have such
// types built in. For MSVC it is a class, which converts to and from the intrinsics' types.
#pragma once

#include <array>

#include "core/compiler.h"

#ifndef SL_VECTOR_CLASS

#define SL_LANES(T, bytes) T __attribute__((vector_size(bytes)))

#else

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#endif

#define SL_LANES(T, bytes) Lanes<T, bytes>

namespace sl::cpu::SL_ISA {

// Loops, for a processor whose intrinsics are not listed below.
template <class T, int kBytes>
struct Native {
  using Type = std::array<T, kBytes / sizeof(T)>;

  template <class Operation>
  SL_INLINE static Type each(Type a, Type b, Operation operation) {
    for (size_t i = 0; i < a.size(); ++i) a[i] = operation(a[i], b[i]);
    return a;
  }
  SL_INLINE static Type all(T x) {
    return each({}, {}, [x](T, T) { return x; });
  }
  SL_INLINE static Type add(Type a, Type b) {
    return each(a, b, [](T x, T y) { return x + y; });
  }
  SL_INLINE static Type sub(Type a, Type b) {
    return each(a, b, [](T x, T y) { return x - y; });
  }
  SL_INLINE static Type mul(Type a, Type b) {
    return each(a, b, [](T x, T y) { return x * y; });
  }
  SL_INLINE static Type div(Type a, Type b) {
    return each(a, b, [](T x, T y) { return x / y; });
  }
  SL_INLINE static Type greatest(Type a, Type b) {
    return each(a, b, [](T x, T y) { return x > y ? x : y; });
  }
};

#define SL_NATIVE(T, bytes, Register, prefix, suffix)                                      \
  template <>                                                                              \
  struct Native<T, bytes> {                                                                \
    using Type = Register;                                                                 \
    SL_INLINE static Type all(T x) { return prefix##_set1_##suffix(x); }                   \
    SL_INLINE static Type add(Type a, Type b) { return prefix##_add_##suffix(a, b); }      \
    SL_INLINE static Type sub(Type a, Type b) { return prefix##_sub_##suffix(a, b); }      \
    SL_INLINE static Type mul(Type a, Type b) { return prefix##_mul_##suffix(a, b); }      \
    SL_INLINE static Type div(Type a, Type b) { return prefix##_div_##suffix(a, b); }      \
    SL_INLINE static Type greatest(Type a, Type b) { return prefix##_max_##suffix(a, b); } \
  }

#if defined(__x86_64__) || defined(_M_X64)
SL_NATIVE(float, 16, __m128, _mm, ps);
SL_NATIVE(double, 16, __m128d, _mm, pd);
#endif
#ifdef __AVX2__
SL_NATIVE(float, 32, __m256, _mm256, ps);
SL_NATIVE(double, 32, __m256d, _mm256, pd);
#endif
#ifdef __AVX512F__
SL_NATIVE(float, 64, __m512, _mm512, ps);
SL_NATIVE(double, 64, __m512d, _mm512, pd);
#endif

template <class T, int kBytes>
class Lanes {
  using Do = Native<T, kBytes>;
  using Type = typename Do::Type;
  using Array = std::array<T, kBytes / sizeof(T)>;

 public:
  Lanes() = default;
  SL_INLINE Lanes(Type all) : all_(all) {}
  SL_INLINE Lanes(T each) : all_(Do::all(each)) {}
  template <class... Rest>
  SL_INLINE Lanes(T first, T second, Rest... rest)
      : all_(sl::bit_cast<Type>(Array{first, second, rest...})) {}

  SL_INLINE operator Type() const { return all_; }
  SL_INLINE T operator[](size_t lane) const { return sl::bit_cast<Array>(all_)[lane]; }

  SL_INLINE Lanes& operator+=(Lanes b) { return *this = *this + b; }
  SL_INLINE Lanes& operator-=(Lanes b) { return *this = *this - b; }
  SL_INLINE Lanes& operator*=(Lanes b) { return *this = *this * b; }
  friend SL_INLINE Lanes operator+(Lanes a, Lanes b) { return Do::add(a.all_, b.all_); }
  friend SL_INLINE Lanes operator-(Lanes a, Lanes b) { return Do::sub(a.all_, b.all_); }
  friend SL_INLINE Lanes operator*(Lanes a, Lanes b) { return Do::mul(a.all_, b.all_); }
  friend SL_INLINE Lanes operator/(Lanes a, Lanes b) { return Do::div(a.all_, b.all_); }

  // As those of core/arithmetic.h, since `?:` cannot be overloaded.
  friend SL_INLINE Lanes greatest(Lanes a, Lanes b) { return Do::greatest(a.all_, b.all_); }
  friend SL_INLINE Lanes if_greater(Lanes a, Lanes b, Lanes then, Lanes otherwise) {
    return each([&](size_t i) { return a[i] > b[i] ? then[i] : otherwise[i]; });
  }
  friend SL_INLINE Lanes if_equal(Lanes a, Lanes b, Lanes then, Lanes otherwise) {
    return each([&](size_t i) { return a[i] == b[i] ? then[i] : otherwise[i]; });
  }

 private:
  template <class Lane>
  SL_INLINE static Lanes each(const Lane& lane) {
    Array lanes;
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = lane(i);
    return sl::bit_cast<Type>(lanes);
  }

  Type all_;
};

}  // namespace sl::cpu::SL_ISA

#endif
