// Dot products of one row with many. Each kind has
//
//   hold(row), with(other)   takes the one row, and gives its product with another
//   fetched_bytes()          how much of another row is worth prefetching
#pragma once

#include <algorithm>

#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {

// Adding up a vector's lanes would take longer than a few scalar products.
template <class T, int kWidth>
class ScalarDot {
 public:
  SL_INLINE static int64_t fetched_bytes() { return kWidth * sizeof(T); }

  SL_INLINE void hold(const T* row) { std::copy_n(row, kWidth, held_); }

  SL_INLINE T with(const T* other) const {
    T sum = held_[0] * other[0];
    SL_UNROLL
    for (int i = 1; i < kWidth; ++i) sum = multiply_add(held_[i], other[i], sum);
    return sum;
  }

 private:
  T held_[kWidth]{};
};

// The row stays in registers. No load passes the end of a row, into a line that was not fetched.
template <class T, class Shape>
class TileDot {
  using Value = typename Shape::Value;

 public:
  SL_INLINE explicit TileDot(Shape tile) : tile_(tile) {
    Sum<T> is_in_the_last[Shape::kElements]{};
    std::fill_n(is_in_the_last + kLast * kWidth, kWidth, 1);
    is_new_ = tile.read(is_in_the_last, kLast);
  }

  SL_INLINE static int64_t fetched_bytes() { return Shape::kElements * sizeof(T); }

  SL_INLINE void hold(const T* row) {
    SL_UNROLL
    for (int i = 0; i < kSize; ++i) held_.v[i] = read(row, i);
  }

  SL_INLINE Sum<T> with(const T* other) const {
    Value sums[2];  // two hide the latency of the multiply-add
    SL_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const Value part = read(other, i);
      sums[i % 2] = i < 2 ? held_.v[i] * part : multiply_add(held_.v[i], part, sums[i % 2]);
    }
    if constexpr (kSize > 1) sums[0] += sums[1];
    return sum_lanes(sums[0]);
  }

 private:
  static constexpr int kSize = Shape::kSize;
  static constexpr int kLast = kSize - 1;
  static constexpr int kWidth = Shape::kElements / kSize;

  // Both rows lose the elements that the last vector repeats, since zero times infinity is NaN.
  SL_INLINE Value read(const T* row, int i) const {
    const Value part = tile_.read(row, i);
    return kSize > 1 && i == kLast ? if_greater(is_new_, Value{}, part, Value{}) : part;
  }

  Shape tile_;
  Value is_new_;
  typename Shape::Sums held_{};
};

// For any width.
template <class T>
class LongDot {
 public:
  SL_INLINE explicit LongDot(int64_t width) : width_(width) {}

  SL_INLINE int64_t fetched_bytes() const {
    return std::min<int64_t>(width_ * sizeof(T), 16 * kCacheLine);
  }

  SL_INLINE void hold(const T* row) { held_ = row; }

  SL_INLINE Sum<T> with(const T* other) const {
    if (width_ == 0) return 0;
    const int64_t body = (width_ - 1) & ~(kLanes<T> - 1);
    const FirstLanes tail = first_lanes<T>(static_cast<int>(width_ - body));
    Vector<T> even = load(held_ + body, tail) * load(other + body, tail);
    Vector<T> odd{};
    const auto add = [&](int64_t i, Vector<T> sum) SL_ALWAYS_INLINE {
      return multiply_add(load(held_ + i), load(other + i), sum);
    };
    int64_t i = 0;
    for (; i + kLanes<T> < body; i += 2 * kLanes<T>) {
      even = add(i, even);
      odd = add(i + kLanes<T>, odd);
    }
    if (i < body) odd = add(i, odd);
    return sum_lanes(even + odd);
  }

 private:
  int64_t width_;
  const T* held_ = nullptr;
};

// Calls body(dot) with the kind that suits rows of this width.
template <class T, class Body>
SL_INLINE bool with_dot(int64_t width, const Body& body) {
  constexpr int kMostScalars = 7;
  constexpr bool kHasLongVectors = sizeof(Floats) == kCacheLine;  // and twice as many registers
  constexpr int kMostVectors = kHasLongVectors && std::is_floating_point_v<T> ? 16 : 8;
  constexpr int64_t kLeastTile = kHasLongVectors ? kLeastLongDotBytes / sizeof(Sum<T>) : 0;
  if constexpr (std::is_floating_point_v<T> && !kHasLongVectors) {
    if (in_range(width - 1, kMostScalars)) {
      return with_width<kMostScalars>(
          width, [&]<int kWidth>(Count<kWidth>) { return body(ScalarDot<T, kWidth>()); });
    }
  }
  if (!in_range(width - 1, kMostVectors * kLanes<T>)) return body(LongDot<T>(width));
  return with_tile<T, kMostVectors>(width, [&]<class Shape>(Shape tile) {
    if constexpr (Shape::kElements >= kLeastTile &&
                  Shape::kElements / Shape::kSize >= std::min<int64_t>(kLanes<T>, 8)) {
      return body(TileDot<T, Shape>(tile));
    } else {
      return body(LongDot<T>(width));
    }
  });
}

}  // namespace sl::cpu::SL_ISA
