// The vocabulary of the kernels. Each header in cpu/simd provides, for its instruction set:
//
//   Floats, Doubles       vectors with arithmetic operators
//   load, store           between memory of any element type and vectors of its Sum type
//   first_lanes<T>(n)     a last argument that confines load or store to n >= 1 elements. A load
//                         of int8 takes it only if a vector has more than eight
//   load_short<n>         n floats, a power of two below a whole vector, and store_short<n>
//   stream                an aligned store that may bypass the caches, until finish_streaming()
//   multiply_add          a * b + c, on vectors and scalars alike
//   square_root           of each element
//   sum_lanes             the sum of a vector's elements
//   top_bits              the top bit of each of 64 bytes
//   without_blanks        only where masked stores are fast: drops the lanes that hold minus zero
//   keep_within           of up to a vector of entries, keeps those whose columns are in a range:
//                         their places in it, and their values times a factor. It returns their
//                         number, and may write a whole vector of each
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <type_traits>
#include <utility>

#include SL_SIMD
#include "core/arithmetic.h"
#include "cpu/base/range.h"
#include "cpu/base/system.h"

namespace sl::cpu::SL_ISA {

template <class T>
using Vector = std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>;

template <class T>
inline constexpr int64_t kLanes = sizeof(Vector<T>) / sizeof(Sum<T>);

template <int kValue>
using Count = std::integral_constant<int, kValue>;

// Calls body(Count<width>), for a width from 1 to kMost.
template <int kMost, class Body>
auto with_width(int64_t width, const Body& body) {
  if constexpr (kMost > 1) {
    if (width < kMost) return with_width<kMost - 1>(width, body);
  }
  return body(Count<kMost>{});
}

// The same for any width. One outside that range gives Count<0>.
template <int kMost, class Body>
auto with_width_if_narrow(int64_t width, const Body& body) {
  if constexpr (kMost > 0) {
    if (in_range(width - 1, kMost)) return with_width<kMost>(width, body);
  }
  return body(Count<0>{});
}

// Subtraction, unlike addition, keeps the sign of zero and so compiles to nothing.
SL_INLINE Floats broadcast(float x) { return x - Floats{}; }
SL_INLINE Doubles broadcast(double x) { return x - Doubles{}; }

// How every method adds an entry to a weight's gradient. For one output the product is rounded
// first, so that a sieve can multiply a whole vector of entries at once.
template <class Value>
SL_INLINE Value add_term(Value value, Value upstream, Value sum) {
  if constexpr (std::is_floating_point_v<Value>) {
    return sum + value * upstream;
  } else {
    return multiply_add(value, upstream, sum);
  }
}

// Turns minus zero, which is kBlank, into zero.
template <class Value>
SL_INLINE Value unblanked(Value x) {
  return x + Value{};
}

// An order in which to take the kCount pieces of a row, each of kBytes, that jumps about among its
// cache lines. Lines in order look like a stream, which the processor fetches far past the row.
template <int kCount, int64_t kBytes>
inline constexpr auto kShuffled = [] {
  std::array<int, kCount> order{};
  std::iota(order.begin(), order.end(), 0);
  const auto key = [](int piece) {
    return std::pair(static_cast<uint32_t>(piece * kBytes / kCacheLine) * kGoldenFraction, piece);
  };
  std::ranges::sort(order, {}, key);
  return order;
}();

// The address `row` rows after `start`, as an integer because the row may be any number.
template <class T>
SL_INLINE uintptr_t row_address(const T* start, int64_t row, int64_t width) {
  return reinterpret_cast<uintptr_t>(start) + static_cast<uintptr_t>(row) * width * sizeof(T);
}

template <class T>
SL_INLINE void prefetch_row(const T* start, int64_t row, int64_t width, int64_t bytes) {
  const uintptr_t address = row_address(start, row, width);
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine) prefetch(address + byte);
  // It may straddle one more line.
  const int64_t row_bytes = width * sizeof(T);
  if (row_bytes % kCacheLine != 0 && (row_bytes & (row_bytes - 1)) != 0)
    prefetch(address + std::min(bytes, row_bytes) - 1);
}

}  // namespace sl::cpu::SL_ISA
