// The vocabulary of the kernels. Each header in cpu/simd provides, for its instruction set:
//
//   Floats, Doubles       vectors with arithmetic operators
//   load, store           between memory of any element type and vectors of its Sum type
//   first_lanes<T>(n)     a last argument that confines load or store to n >= 1 elements
//   stream                an aligned store that may bypass the caches, until finish_streaming()
//   multiply_add          a * b + c, on vectors and scalars alike
//   square_root           of each element
//   sum_lanes             the sum of a vector's elements
#pragma once

#include <algorithm>
#include <type_traits>

#include SL_SIMD
#include "core/arithmetic.h"
#include "cpu/base/system.h"

namespace sl::cpu::SL_ISA {

template <class T>
using Vector = std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>;

template <class T>
inline constexpr int64_t kLanes = sizeof(Vector<T>) / sizeof(Sum<T>);

// Subtraction, unlike addition, keeps the sign of zero and so compiles to nothing.
SL_INLINE Floats broadcast(float x) { return x - Floats{}; }
SL_INLINE Doubles broadcast(double x) { return x - Doubles{}; }

// kVectors adjacent vectors of a row, the last of them perhaps not full: the part of a row that a
// kernel holds in registers.
template <class T, int kVectors>
class Tile {
 public:
  using Value = Vector<T>;
  static constexpr int kSize = kVectors;
  struct Sums {
    Value v[kSize];
  };

  SL_INLINE explicit Tile(int64_t elements)
      : last_(first_lanes<T>(static_cast<int>(elements - (kVectors - 1) * kLanes<T>))) {}

  SL_INLINE static Value spread(Sum<T> x) { return broadcast(x); }

  template <class Stored>
  SL_INLINE Value read(const Stored* start, int i) const {
    return i < kVectors - 1 ? load(start + i * kLanes<T>) : load(start + i * kLanes<T>, last_);
  }

  SL_INLINE void write(T* start, int i, Value v) const {
    return i < kVectors - 1 ? store(start + i * kLanes<T>, v)
                            : store(start + i * kLanes<T>, v, last_);
  }

 private:
  FirstLanes last_;
};

// The tile of a single element, where a masked vector would be slower than a scalar.
template <class T>
struct ScalarTile {
  using Value = Sum<T>;
  static constexpr int kSize = 1;
  struct Sums {
    Value v[kSize];
  };

  SL_INLINE static Value spread(Value x) { return x; }
  template <class Stored>
  SL_INLINE static Value read(const Stored* start, int /*i*/) {
    return widen(*start);
  }
  SL_INLINE static void write(T* start, int /*i*/, Value v) { *start = narrow<T>(v); }
};

inline constexpr int kMaxTileVectors = 8;

// Calls body(tile) with the smallest tile that holds `elements`.
template <class T, int kVectors = kMaxTileVectors, class Body>
SL_INLINE bool with_tile(int64_t elements, const Body& body) {
  if constexpr (kVectors > 1) {
    if (elements <= (kVectors - 1) * kLanes<T>) return with_tile<T, kVectors - 1>(elements, body);
  } else if (elements == 1) {
    return body(ScalarTile<T>{});
  }
  return body(Tile<T, kVectors>(elements));
}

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
  if (width * sizeof(T) % kCacheLine != 0)
    prefetch(address + std::min<int64_t>(bytes, width * sizeof(T)) - 1);
}

}  // namespace sl::cpu::SL_ISA
