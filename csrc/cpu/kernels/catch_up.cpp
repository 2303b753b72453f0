// The loop that carries core/optim/drift.h over rows of a weight and its moments.
#include <algorithm>

#include "cpu/base/range.h"
#include "cpu/kernels/elements.h"
#include "cpu/kernels/entry_points.h"

namespace sl::cpu::SL_ISA {
namespace {

constexpr int64_t kChunk = 2048;

// One thread's share of the rows. If they may be repeated, it reads them all and keeps those that
// hash to it, which costs far less than claiming each with a locked instruction.
class Share {
 public:
  Share(const CatchUp& op, uint32_t factor, int part, int parts)
      : indices_(op.indices),
        rows_(op.tensors.weight.rows),
        factor_(factor),
        left_(op.are_distinct ? even_part(indices_.size, part, parts) : Range{0, indices_.size}),
        hashes_(op.are_distinct ? Range{0, kHashes} : even_part(kHashes, part, parts)) {}

  bool is_empty() const { return left_.size() == 0; }

  // Writes up to kChunk more of them, and returns how many.
  SL_APART int64_t take(int32_t* own) {
    if (indices_.data == nullptr) return take(own, [](int64_t k) { return k; });
    return with_index_type(indices_.type, [&]<class Index>(Index) {
      const auto* indices = indices_.as<Index>();
      return take(own, [indices](int64_t k) { return read_once(indices[k]); });
    });
  }

 private:
  static constexpr int64_t kHashes = int64_t{1} << 32;

  template <class RowAt>
  SL_INLINE int64_t take(int32_t* own, const RowAt& row_at) {
    const Range hashes = hashes_;
    const int64_t rows = rows_;
    const int64_t end = left_.end;
    const uint32_t factor = factor_;
    int64_t count = 0;
    int64_t k = left_.begin;
    for (; k < end && count < kChunk; ++k) {
      const int64_t row = row_at(k);
      if (!in_range(row, rows)) [[unlikely]]
        continue;
      own[count] = static_cast<int32_t>(row);
      const uint32_t hash = static_cast<uint32_t>(row >> kRowsTogetherShift) * factor;
      count += static_cast<int64_t>(hashes.contains(hash));
    }
    left_.begin = k;
    return count;
  }

  Array indices_;
  int64_t rows_;
  uint32_t factor_;
  Range left_;
  Range hashes_;
};

// Keeps the rows that are behind, once each, with the stamps that they had. Returns how many.
SL_APART int64_t claim(const CatchUp op, int64_t count, int32_t* rows, int32_t* stamps) {
  constexpr int64_t kAhead = 64;
  for (int64_t i = 0; i < std::min(kAhead, count); ++i)
    prefetch_to_write(row_address(op.stamps, rows[i], 1));
  int64_t behind = 0;
  for (int64_t i = 0; i < count; ++i) {
    prefetch_to_write(row_address(op.stamps, rows[std::min(i + kAhead, count - 1)], 1));
    const int32_t row = rows[i];
    const int32_t stamp = read_once(op.stamps[row]);
    op.stamps[row] = op.steps;
    rows[behind] = row;
    stamps[behind] = stamp;
    behind += static_cast<int64_t>(in_range(stamp, op.steps));
  }
  return behind;
}

template <class T, bool kIsAdam, int kWidth>
SL_APART void catch_up_typed(const CatchUp op, Share share) {
  const Elements<T, kIsAdam ? kAdamDrifts : kSgdDrifts, kWidth> elements(op.tensors);
  const int64_t width = elements.width();
  while (!share.is_empty()) {
    int32_t rows[kChunk];
    int32_t stamps[kChunk];
    const int64_t count = claim(op, share.take(rows), rows, stamps);
    for (int64_t i = 0; i < std::min(count, elements.rows_ahead()); ++i)
      elements.fetch_row(rows[i]);
    for (int64_t i = 0; i < count; ++i) {
      prefetch_near(row_address(op.drifts, stamps[std::min(i + 8, count - 1)], 1));
      const auto by = op.drifts[stamps[i]].template as<Sum<T>>();
      const Later later = elements.later(i, count, [&](int64_t j) { return rows[j]; });
      elements.change(rows[i] * width, width, later,
                      [&](auto& x, auto /*read*/) { drift(x, by, kIsAdam, SquareRoot{}); });
    }
  }
}

}  // namespace

// A row's hash is its product with `factor`: see cpu/catch_up.cpp.
void catch_up(const CatchUp& op, uint32_t factor, int part, int parts) {
  const Share share(op, factor, part, parts);
  with_sum_type(op.tensors.weight.type, [&]<class T>(T) {
    if (op.tensors.second == nullptr) return catch_up_typed<T, false, 0>(op, share);
    constexpr int kMostWidth = std::is_same_v<T, float> ? kMostKnownWidth : 1;
    with_width_if_narrow<kMostWidth>(op.tensors.weight.width, [&]<int kWidth>(Count<kWidth>) {
      catch_up_typed<T, true, kWidth>(op, share);
    });
  });
}

}  // namespace sl::cpu::SL_ISA
