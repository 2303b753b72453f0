// For rows wider than the registers. Memory gives a row faster when it is read from end to end, so
// the sums wait in the L1 cache and a few entries at a time sweep across all of them.
#pragma once

#include <algorithm>

#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"
#include "cpu/kernels/write_result.h"

namespace sl::cpu::SL_ISA {

inline constexpr int64_t kMostSweptOutputs = 1024;

template <class T, class Index>
class ForwardSweep {
 public:
  ForwardSweep(const ForwardPlan& plan, Range outputs)
      : plan_(plan),
        outputs_(outputs),
        vectors_((outputs.size() - 1) / kLanes<T>),
        last_(outputs.size() - vectors_ * kLanes<T>) {}

  SL_FLATTEN bool run(Range rows) const {
    Vector<T> sums[kMostSweptOutputs / kLanes<T>];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      std::fill_n(sums, vectors_ + 1, Vector<T>{});
      int64_t k = plan_.x.offsets[row];
      const int64_t end = plan_.x.offsets[row + 1];
      for (; k + 4 <= end; k += 4) {
        if (!add<4>(sums, k)) return false;
      }
      if (end - k >= 2 && !add<2>(sums, k)) return false;
      if ((end - k) % 2 == 1 && !add<1>(sums, end - 1)) return false;
      write(sums, row);
    }
    if (plan_.strategy.bypasses_cache) finish_streaming();
    return true;
  }

 private:
  static constexpr int64_t kVectorsInALine = kCacheLine / sizeof(T) / kLanes<T>;

  template <int kCount>
  SL_INLINE bool add(Vector<T>* sums, int64_t first) const {
    const auto* indices = plan_.x.indices.template as<Index>();
    const T* weight = plan_.weight.template row<T>(0) + outputs_.begin;
    const int64_t width = plan_.weight.width;
    const int64_t later =
        std::min(first + plan_.strategy.prefetch_distance, plan_.x.nnz() - kCount);
    const T* rows[kCount];
    uintptr_t later_rows[kCount];
    Vector<T> values[kCount];
    SL_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const int64_t column = read_once(indices[first + j]);
      if (!in_range(column, plan_.x.features)) [[unlikely]]
        return false;
      rows[j] = weight + column * width;
      later_rows[j] = row_address(weight, indices[later + j], width);
      values[j] = broadcast(widen(plan_.x.values.template as<T>()[first + j]));
    }

    const auto fetch = [&](int64_t element) {
      SL_UNROLL
      for (int j = 0; j < kCount; ++j) prefetch(later_rows[j] + element * sizeof(T));
    };
    const auto add_vector = [&](int64_t i, const auto& read) {
      Vector<T> sum = sums[i];
      SL_UNROLL
      for (int j = 0; j < kCount; ++j)
        sum = multiply_add(values[j], read(rows[j] + i * kLanes<T>), sum);
      sums[i] = sum;
    };
    const auto whole = [](const T* start) { return load(start); };
    const int64_t vectors = vectors_;
    int64_t i = 0;
    for (; i + kVectorsInALine <= vectors; i += kVectorsInALine) {
      fetch(i * kLanes<T>);
      SL_UNROLL
      for (int64_t within = 0; within < kVectorsInALine; ++within) add_vector(i + within, whole);
    }
    fetch(i * kLanes<T>);
    if (width * sizeof(T) % kCacheLine != 0) fetch(outputs_.size() - 1);
    for (; i < vectors; ++i) add_vector(i, whole);
    add_vector(vectors, [&](const T* start) { return last_.read(start, 0); });
    return true;
  }

  SL_INLINE void write(const Vector<T>* sums, int64_t row) const {
    const Result<T> result(plan_, row, outputs_.begin);
    for (int64_t i = 0, vectors = vectors_; i < vectors; ++i) {
      result.write_whole(i * kLanes<T>, sums[i], plan_.strategy.bypasses_cache);
    }
    if (plan_.strategy.bypasses_cache)
      return result.write_whole(vectors_ * kLanes<T>, sums[vectors_], true);
    result.write(vectors_ * kLanes<T>, last_, sums + vectors_);
  }

  ForwardPlan plan_;
  Range outputs_;
  int64_t vectors_;  // before the last, which may not be full
  Tile<T, 1> last_;
};

}  // namespace sl::cpu::SL_ISA
