// Rows too narrow to fill a vector are copied side by side, changed there, and copied back.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>

#include "core/operations.h"
#include "cpu/base/range.h"
#include "cpu/kernels/vector.h"

namespace sl::cpu::SL_ISA {

inline constexpr int64_t kNarrowRow = 7;

// Some rows of one array. The rows that come next are fetched meanwhile.
template <class T, int kWidth>
class RowCopies {
 public:
  static constexpr int64_t kRows = 64;

  explicit RowCopies(void* whole) : whole_(static_cast<T*>(whole)) {}

  void* data() { return whole_ != nullptr ? copies_ : nullptr; }

  SL_INLINE void read(const int64_t* rows, const int64_t* later, int64_t count) {
    for (int64_t i = 0; whole_ != nullptr && i < count; ++i) {
      prefetch_row(whole_, later[i], kWidth, 1);
      std::memcpy(copies_ + i * kWidth, whole_ + rows[i] * kWidth, kWidth * sizeof(T));
    }
  }

  SL_INLINE void write(const int64_t* rows, int64_t count) const {
    for (int64_t i = 0; whole_ != nullptr && i < count; ++i) {
      std::memcpy(whole_ + rows[i] * kWidth, copies_ + i * kWidth, kWidth * sizeof(T));
    }
  }

 private:
  T* whole_;
  T copies_[kRows * kWidth];
};

using ChangeCopies = std::function<void(const WeightAndMoments& copies, Range positions)>;

// Takes the positions a chunk at a time, for widths from 2. It stops at an id gone bad.
template <class T, int kWidth = kNarrowRow>
void with_rows_side_by_side(const WeightAndMoments& tensors, const int64_t* row_ids,
                            Range positions, const ChangeCopies& change) {
  if constexpr (kWidth > 2) {
    if (tensors.weight.width < kWidth)
      return with_rows_side_by_side<T, kWidth - 1>(tensors, row_ids, positions, change);
  }
  using Moment = RowCopies<Sum<T>, kWidth>;
  constexpr int64_t kRows = Moment::kRows;
  RowCopies<T, kWidth> weight(tensors.weight.data);
  Moment moments[] = {Moment(tensors.first), Moment(tensors.second), Moment(tensors.largest)};
  const WeightAndMoments copies{{weight.data(), tensors.weight.type, kRows, kWidth},
                                moments[0].data(),
                                moments[1].data(),
                                moments[2].data()};
  for (int64_t first = positions.begin; first < positions.end; first += kRows) {
    const int64_t count = std::min(kRows, positions.end - first);
    const int64_t next = std::min(first + kRows, positions.end - count);
    int64_t rows[kRows];
    int64_t later[kRows];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = read_once(row_ids[first + i]);
      if (!in_range(row, tensors.weight.rows)) [[unlikely]]
        return;
      rows[i] = row;
      later[i] = row_ids[next + i];
    }
    weight.read(rows, later, count);
    for (Moment& moment : moments) moment.read(rows, later, count);
    change(copies, Range{first, first + count});
    weight.write(rows, count);
    for (const Moment& moment : moments) moment.write(rows, count);
  }
}

}  // namespace sl::cpu::SL_ISA
