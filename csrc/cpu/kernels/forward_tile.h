// The outputs that fit one tile, summed in registers.
#pragma once

#include <algorithm>
#include <bit>

#include "core/quantized.h"
#include "cpu/kernels/runs.h"
#include "cpu/kernels/write_result.h"

namespace sl::cpu::SL_ISA {

// Which cache the rows of later entries are brought into.
enum class Fetch : uint8_t { kNone, kNear, kFar };

// `Weight` is T or int8_t.
template <class T, class Index, class Shape, class Weight>
class ForwardTile {
  using Sums = typename Shape::Sums;

 public:
  // A narrow row has too few sums to hide the latency of adding, so its entries take turns at four.
  static constexpr int kTurns =
      Shape::kSize <= 2 && Shape::kElements * sizeof(Sum<T>) <= kInterleavedSumBytes ? 4 : 1;

  SL_INLINE ForwardTile(const ForwardPlan& plan, Range outputs, Shape tile)
      : x_(plan.x),
        weight_(plan.weight.row<Weight>(0) + outputs.begin),
        width_(plan.weight.width),
        rest_of_row_(width_ - outputs.begin),
        last_byte_(outputs.size() * sizeof(Weight) - 1),
        ahead_(plan.prefetch_distance),
        fetches_until_(ahead_ > 0 ? x_.nnz() - ahead_ : 0),
        prefetches_near_(plan.prefetches_near),
        straddles_(last_byte_ - alignment(plan) >= (kBytes - 1) / kCacheLine * kCacheLine),
        result_(plan, outputs.begin),
        tile_(tile) {}

  SL_INLINE bool whole_rows(Range rows) const {
    constexpr int64_t kRowsAhead = 8;
    if constexpr (std::is_same_v<Weight, float> && Shape::kSize <= 8) {
      if (result_.is_plain()) {
        if (ahead_ == 0) return plain_rows<Fetch::kNone>(rows, x_.nnz());
        if (prefetches_near_ && !plain_rows<Fetch::kNear>(rows, fetches_until_)) return false;
      }
    }
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if constexpr (kTurns == 1)
        result_.prefetch_if_scattered(std::min(row + kRowsAhead, x_.count - 1), kBytes);
      Total total{};
      int64_t k = x_.offsets[row];
      const int64_t end = x_.offsets[row + 1];
      if constexpr (kTurns > 1) {
        if (end - k >= kTurns && !add_in_turns(total, k, end)) return false;
      }
      if (!add_all<1>(&total, k, end)) return false;
      write(row, total);
    }
    return true;
  }

  // Long rows share many columns. A group of rows takes one block of columns at a time, so that
  // the block's weights stay in the core's cache. An unsorted row just waits for later blocks.
  SL_INLINE bool by_column_blocks(Range rows, int64_t block_columns) const {
    constexpr int64_t kMostInAGroup = std::min<int64_t>(256, (128 << 10) / sizeof(Sums));
    const int64_t groups = ceil_div(rows.size(), kMostInAGroup);
    const int32_t* offsets = x_.offsets + rows.begin;
    Sums partial[kMostInAGroup];
    int64_t next[kMostInAGroup];
    for (int64_t group = 0; group < groups; ++group) {
      const auto [first, end] = even_part(rows.size(), group, groups);
      const int64_t count = end - first;
      std::fill_n(partial, count, Sums{});
      std::copy_n(offsets + first, count, next);
      const int64_t fetched_by_a_row = ceil_div(block_columns, count);
      for (int64_t limit = 0; limit < x_.features;) {
        limit = std::min(limit + block_columns, x_.features);
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t j = 0; j < fetched_by_a_row; ++j)
            prefetch_weights<Fetch::kFar>(limit + i * fetched_by_a_row + j);
          prefetch_entries<T>(x_, next[i + 2 < count ? i + 2 : 0]);
          Total total{partial[i], 0};
          int64_t k = next[i];
          for (const int64_t last = offsets[first + i + 1]; k < last && add(total, k, limit);) ++k;
          next[i] = k;
          partial[i] = total.sums;
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        if (next[i] != offsets[first + i + 1]) return false;
        result_.write(rows.begin + first + i, 0, tile_, partial[i].v);
      }
    }
    return true;
  }

 private:
  static constexpr int64_t kBytes = Shape::kElements * sizeof(Weight);
  static constexpr bool kIsQuantized = std::is_same_v<Weight, int8_t>;

  struct Total {
    Sums sums;
    Sum<T> offset;  // of int8 rows. It is the same for every output, so it is summed only once
  };

  SL_INLINE int64_t width() const { return Shape::kElements == 1 && !kIsQuantized ? 1 : width_; }

  // That which the tile has in every row, up to a cache line.
  SL_INLINE int64_t alignment(const ForwardPlan& plan) const {
    const uintptr_t places = plan.weight.row_bytes() | reinterpret_cast<uintptr_t>(weight_);
    return int64_t{1} << std::countr_zero(places | kCacheLine);
  }

  template <Fetch kFetch>
  SL_INLINE void prefetch_weights(int64_t column) const {
    const uintptr_t address = row_address(weight_, column, width());
    const auto fetch = [address](int64_t byte) SL_ALWAYS_INLINE {
      kFetch == Fetch::kNear ? prefetch_near(address + byte) : prefetch(address + byte);
    };
    SL_UNROLL
    for (int64_t byte = 0; byte < kBytes; byte += kCacheLine) fetch(byte);
    if (Shape::kElements > 1 && straddles_) fetch(last_byte_);
    if constexpr (kIsQuantized) fetch(rest_of_row_ - 1);
  }

  // Returns false, having added nothing, unless the entry's column is in [0, limit).
  template <Fetch kFetch = Fetch::kNone>
  SL_INLINE bool add(Total& total, int64_t k, int64_t limit) const {
    const int64_t column = column_at<Index>(x_, k);
    if (!in_range(column, limit)) [[unlikely]]
      return false;
    const Weight* row = weight_ + column * width();
    Sum<T> factor = widen(x_.values.as<T>()[k]);
    if constexpr (kIsQuantized) {
      const RowScale of_row = scale_before(row + rest_of_row_);
      total.offset = multiply_add(factor, of_row.offset, total.offset);
      factor *= of_row.scale;
    }
    const auto value = Shape::spread(factor);
    if constexpr (kFetch != Fetch::kNone)
      prefetch_weights<kFetch>(column_at<Index>(x_, k + ahead_));
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i)
      total.sums.v[i] = multiply_add(value, tile_.read(row, i), total.sums.v[i]);
    return true;
  }

  // Gives an entry to each of kCount totals, for as long as there are that many.
  template <int kCount, Fetch kFetch>
  SL_INLINE bool add_until(Total* totals, int64_t& k, int64_t end) const {
    for (; k <= end - kCount; k += kCount) {
      SL_UNROLL
      for (int j = 0; j < kCount; ++j) {
        if (!add<kFetch>(totals[j], k + j, x_.features)) return false;
      }
    }
    return true;
  }

  // The fewer instructions an entry takes, the more rows are on their way from memory at once. So
  // each kind of prefetching has a loop of its own.
  template <int kCount>
  SL_INLINE bool add_all(Total* totals, int64_t& k, int64_t end) const {
    if (k < fetches_until_) {
      const int64_t until = std::min(end, fetches_until_);
      if (prefetches_near_ ? !add_until<kCount, Fetch::kNear>(totals, k, until)
                           : !add_until<kCount, Fetch::kFar>(totals, k, until))
        return false;
    }
    return add_until<kCount, Fetch::kNone>(totals, k, end);
  }

  // Takes those at the front of `rows` that end by entry `until`. A short row has few instructions
  // but these, so whatever is the same for all rows is decided outside the loop.
  template <Fetch kFetch>
  SL_INLINE bool plain_rows(Range& rows, int64_t until) const {
    auto out = result_.from(rows.begin, tile_);
    const int32_t* next = x_.offsets + rows.begin;
    for (int64_t k = *next; next != x_.offsets + rows.end && next[1] <= until; ++next) {
      const int64_t end = next[1];
      Total total{};
      if constexpr (kTurns > 1) {
        if (end - k >= kTurns) {
          Total turns[kTurns]{};
          if (!add_until<kTurns, kFetch>(turns, k, end)) return false;
          join(turns, total);
        }
      }
      if (!add_until<1, kFetch>(&total, k, end)) return false;
      out.write_next(total.sums.v);
    }
    rows.begin = next - x_.offsets;
    return true;
  }

  // Leaves `k` at the last few entries.
  SL_INLINE bool add_in_turns(Total& total, int64_t& k, int64_t end) const {
    Total turns[kTurns]{};
    if (!add_all<kTurns>(turns, k, end)) return false;
    join(turns, total);
    return true;
  }

  SL_INLINE static void join(const Total (&turns)[4], Total& total) {
    const auto& [a, b, c, d] = turns;
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i)
      total.sums.v[i] = (a.sums.v[i] + b.sums.v[i]) + (c.sums.v[i] + d.sums.v[i]);
    total.offset = (a.offset + b.offset) + (c.offset + d.offset);
  }

  SL_INLINE void write(int64_t row, Total& total) const {
    if constexpr (kIsQuantized) {
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i) total.sums.v[i] += Shape::spread(total.offset);
    }
    result_.write(row, 0, tile_, total.sums.v);
  }

  Rows x_;
  const Weight* weight_;
  int64_t width_;
  int64_t rest_of_row_;
  int64_t last_byte_;
  int64_t ahead_;
  int64_t fetches_until_;  // the entries before this one have another that far ahead
  bool prefetches_near_;
  bool straddles_;  // whether a tile may end in a line that its vectors do not start in
  Result<T> result_;
  Shape tile_;
};

}  // namespace sl::cpu::SL_ISA
