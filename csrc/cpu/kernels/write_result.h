#pragma once

#include "cpu/kernels/table.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {

// The output, from `first_output` on. Writing scales sums, adds the bias, and rounds once.
template <class T>
class Result {
 public:
  SL_INLINE Result(const ForwardPlan& plan, int64_t first_output)
      : alpha_(static_cast<Sum<T>>(plan.alpha)),
        beta_(static_cast<Sum<T>>(plan.beta)),
        out_(plan.out.row<T>(0) + first_output),
        bias_(plan.bias.rows > 0 ? plan.bias.row<T>(0) + first_output : nullptr),
        out_rows_(plan.out_rows),
        width_(plan.out.width),
        bias_stride_(plan.bias.rows > 1 ? width_ : 0),
        streams_(plan.streams) {}

  template <class Shape>
  SL_INLINE void write(int64_t row, int64_t at, const Shape& tile,
                       const typename Shape::Value* sums) const {
    T* out = out_ + (out_rows_ != nullptr ? out_rows_[row] : row) * width_ + at;
    const auto write_all = [&](bool has_bias, bool streams) SL_ALWAYS_INLINE {
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i) {
        auto value = Shape::spread(alpha_) * sums[i];
        if (has_bias) {
          const auto bias = tile.read(bias_ + row * bias_stride_ + at, i);
          value = multiply_add(Shape::spread(beta_), bias, value);
        }
        tile.write(out, i, value, streams);
      }
    };
    if (streams_) return write_all(bias_ != nullptr, true);
    return bias_ != nullptr ? write_all(true, false) : write_all(false, false);
  }

  // Whether its rows follow one another, go through the cache, and share any bias.
  SL_INLINE bool is_plain() const { return out_rows_ == nullptr && !streams_ && bias_stride_ == 0; }

  // Writes the rows of a plain result in order, with the bias at hand.
  template <class Shape>
  struct Cursor {
    T* out;
    int64_t width;
    Shape tile;
    typename Shape::Value alpha, beta;
    typename Shape::Sums bias;

    SL_INLINE void write_next(const typename Shape::Value* sums) {
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i)
        tile.write(out, i, multiply_add(beta, bias.v[i], alpha * sums[i]));
      out += width;
    }
  };

  template <class Shape>
  SL_INLINE Cursor<Shape> from(int64_t row, const Shape& tile) const {
    // With no bias it adds -1 * 0, which changes no number, not even the sign of a zero.
    const auto beta = Shape::spread(bias_ != nullptr ? beta_ : -1);
    Cursor<Shape> cursor{out_ + row * width_, width_, tile, Shape::spread(alpha_), beta, {}};
    for (int i = 0; bias_ != nullptr && i < Shape::kSize; ++i)
      cursor.bias.v[i] = tile.read(bias_, i);
    return cursor;
  }

  // The processor foresees rows that follow one another, but not these.
  SL_INLINE void prefetch_if_scattered(int64_t row, int64_t bytes) const {
    if (out_rows_ != nullptr && !streams_) prefetch_row(out_, out_rows_[row], width_, bytes);
  }

 private:
  Sum<T> alpha_;
  Sum<T> beta_;
  T* out_;
  const T* bias_;
  const int32_t* out_rows_;
  int64_t width_;
  int64_t bias_stride_;
  bool streams_;
};

}  // namespace sl::cpu::SL_ISA
