// The element types, and conversion between how each is stored and how it is summed.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "core/compiler.h"

namespace sl {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

enum class Type : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64, kInt8, kInt32, kInt64 };
inline constexpr const char* kTypeNames[] = {"float16", "bfloat16", "float32", "float64",
                                             "int8",    "int32",    "int64"};

// It names every type, so that the compiler asks what a new one is.
SL_INLINE constexpr int64_t size_of(Type type) {
  switch (type) {
    case Type::kInt8:
      return 1;
    case Type::kFloat16:
    case Type::kBFloat16:
      return 2;
    case Type::kFloat32:
    case Type::kInt32:
      return 4;
    case Type::kFloat64:
    case Type::kInt64:
      break;
  }
  return 8;
}

constexpr bool is_real(Type type) {
  return type == Type::kFloat16 || type == Type::kBFloat16 || type == Type::kFloat32 ||
         type == Type::kFloat64;
}

constexpr bool is_index(Type type) { return type == Type::kInt32 || type == Type::kInt64; }

// The type in which elements of type T are summed.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr Type sum_type(Type type) { return type == Type::kFloat64 ? type : Type::kFloat32; }

// The bindings check types first, so this marks a fault of ours.
[[noreturn]] SL_NEVER_INLINE void refuse_type() {
  throw std::logic_error("a kernel was given an element type that it does not take");
}

// Each calls `body` with a zero of the C++ type that `type` names.
template <class Body>
auto with_real_type(Type type, const Body& body) {
  if (type == Type::kFloat32) return body(float{});
  if (type == Type::kFloat64) return body(double{});
  if (type == Type::kFloat16) return body(Float16{});
  if (type != Type::kBFloat16) refuse_type();
  return body(BFloat16{});
}

template <class Body>
auto with_sum_type(Type type, const Body& body) {
  if (type == Type::kFloat32) return body(float{});
  if (type != Type::kFloat64) refuse_type();
  return body(double{});
}

template <class Body>
auto with_index_type(Type type, const Body& body) {
  if (type == Type::kInt32) return body(int32_t{});
  if (type != Type::kInt64) refuse_type();
  return body(int64_t{});
}

SL_INLINE float widen(int8_t x) { return x; }
SL_INLINE float widen(float x) { return x; }
SL_INLINE double widen(double x) { return x; }
SL_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

SL_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t sign = (x.bits & 0x8000U) << 16;
  const uint32_t magnitude = x.bits & 0x7FFFU;
  if (magnitude >= 0x7C00) return bit_cast<float>(sign | 0x7F800000 | magnitude << 13);
  if (magnitude >= 0x0400) return bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
#endif
}

// Drops the low `count` bits, rounding to nearest and ties to even.
SL_INLINE uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

SL_INLINE uint32_t float16_magnitude(uint32_t float_magnitude) {
  if (float_magnitude > 0x7F800000) return 0x7E00;   // NaN
  if (float_magnitude >= 0x47800000) return 0x7C00;  // 65,536 and above
  if (float_magnitude >= 0x38800000) return round_off(float_magnitude - (112U << 23), 13);
  // Subnormal. Floats near one half are 2^-24 apart, so the addition does the rounding.
  return bit_cast<uint32_t>(bit_cast<float>(float_magnitude) + 0.5F) - bit_cast<uint32_t>(0.5F);
}

template <class T>
SL_INLINE T narrow(Sum<T> x) {
  if constexpr (std::is_floating_point_v<T>) {
    return x;
  } else {
    const auto bits = bit_cast<uint32_t>(x);
    const uint32_t magnitude = bits & 0x7FFFFFFF;
    if constexpr (std::is_same_v<T, Float16>) {
      return {static_cast<uint16_t>((bits >> 16 & 0x8000) | float16_magnitude(magnitude))};
    } else {
      return {static_cast<uint16_t>(magnitude > 0x7F800000 ? 0x7FC0 : round_off(bits, 16))};
    }
  }
}

}  // namespace sl
