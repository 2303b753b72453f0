// Wide outputs, summed in the L1 cache. Several rows of the weight are read side by side, each from
// end to end, which keeps memory busier than one row at a time does.
#pragma once

#include <algorithm>

#include "cpu/kernels/runs.h"
#include "cpu/kernels/write_result.h"

namespace sl::cpu::SL_ISA {

// There are from one to kMostVectors vectors of outputs. The last vector ends where they do.
template <class T>
class ForwardSweep {
 public:
  static constexpr int kMostVectors = 4096 / sizeof(Vector<T>);

  SL_INLINE ForwardSweep(const ForwardPlan& plan, Range outputs)
      : x_(plan.x),
        weight_(plan.weight.row<T>(0) + outputs.begin),
        width_(plan.weight.width),
        outputs_(outputs.size()),
        ahead_(plan.prefetch_distance),
        result_(plan, outputs.begin) {}

  SL_INLINE bool whole_rows(Range rows) const {
    const int64_t vectors = ceil_div(outputs_, kLanes<T>);
    const int64_t last = x_.offsets[rows.end] - 1;
    Vector<T> sums[kMostVectors];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      std::fill_n(sums, vectors, Vector<T>{});
      const int64_t end = x_.offsets[row + 1];
      for (int64_t k = x_.offsets[row]; k < end; k += kSideBySide) {
        if (!add<kSideBySide>(sums, k, end - k, last)) return false;
      }
      int64_t i = 0;
      for (; i + 8 < vectors; i += 8)
        result_.write(row, place(i), Tile<T, 8>(8 * kLanes<T>), &sums[i]);
      for (; i < vectors; ++i) result_.write(row, place(i), Tile<T, 1>(kLanes<T>), &sums[i]);
    }
    return true;
  }

 private:
  static constexpr int kSideBySide = 8;
  static constexpr int64_t kVectorsInALine = kCacheLine / (kLanes<T> * sizeof(T));

  SL_INLINE int64_t place(int64_t i) const { return std::min(i * kLanes<T>, outputs_ - kLanes<T>); }

  // Adds the kCount entries from `k`, or the `left` that there are. It prefetches up to entry
  // `last`.
  template <int kCount>
  SL_INLINE bool add(Vector<T>* sums, int64_t k, int64_t left, int64_t last) const {
    if constexpr (kCount > 1) {
      if (left < kCount) return add<kCount - 1>(sums, k, left, last);
    }
    const T* rows[kCount];
    uintptr_t later[kCount];
    Vector<T> values[kCount];
    SL_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const int64_t column = column_at<AnyIndex>(x_, k + j);
      if (!in_range(column, x_.features)) [[unlikely]]
        return false;
      rows[j] = weight_ + column * width_;
      values[j] = broadcast(widen(x_.values.as<T>()[k + j]));
      const int64_t next = std::min(k + j + ahead_, last);
      later[j] = row_address(weight_, column_at<AnyIndex>(x_, next), width_);
    }
    const auto fetch = [&](int64_t at) SL_ALWAYS_INLINE {
      SL_UNROLL
      for (int j = 0; j < kCount; ++j) prefetch_near(later[j] + at * sizeof(T));
    };
    const auto add_vector = [&](int64_t i, int64_t at) SL_ALWAYS_INLINE {
      Vector<T> sum = sums[i];
      SL_UNROLL
      for (int j = 0; j < kCount; ++j) sum = multiply_add(values[j], load(rows[j] + at), sum);
      sums[i] = sum;
    };
    int64_t i = 0;
    for (; (i + kVectorsInALine) * kLanes<T> <= outputs_; i += kVectorsInALine) {
      fetch(i * kLanes<T>);
      SL_UNROLL
      for (int64_t next = i; next < i + kVectorsInALine; ++next) add_vector(next, next * kLanes<T>);
    }
    if (i * kLanes<T> < outputs_) fetch(i * kLanes<T>);
    if (width_ * sizeof(T) % kCacheLine != 0) fetch(outputs_ - 1);
    for (; i * kLanes<T> < outputs_; ++i) add_vector(i, place(i));
    return true;
  }

  Rows x_;
  const T* weight_;
  int64_t width_;
  int64_t outputs_;
  int64_t ahead_;
  Result<T> result_;
};

}  // namespace sl::cpu::SL_ISA
