// The outputs that fit one tile, summed in registers.
#pragma once

#include <algorithm>
#include <bit>

#include "core/quantized.h"
#include "cpu/kernels/runs.h"
#include "cpu/kernels/write_result.h"

namespace sl::cpu::SL_ISA {

// How often the rows of later entries are asked for. See ForwardPlan.
enum class Fetch : uint8_t { kNever, kOnce, kTwice };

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
        again_(plan.second_distance),
        fetches_until_(ahead_ > 0 ? x_.nnz() - ahead_ : 0),
        straddles_(last_byte_ - alignment(plan) >= (kBytes - 1) / kCacheLine * kCacheLine),
        result_(plan, outputs.begin),
        tile_(tile) {}

  SL_INLINE bool whole_rows(Range rows) const {
    constexpr int64_t kRowsAhead = 8;
    if constexpr (std::is_same_v<Weight, float> && Shape::kSize <= 8) {
      if (result_.is_plain()) {
        if (ahead_ == 0) return plain_rows<Fetch::kNever>(rows, x_.nnz());
        if (again_ == 0 ? !plain_rows<Fetch::kOnce>(rows, fetches_until_)
                        : !plain_rows<Fetch::kTwice>(rows, fetches_until_))
          return false;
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

  // Adds each row's entries in the block to its sums, from output `at` of those on. The last block
  // writes them out. An unsorted row just waits for later blocks.
  SL_INLINE bool add_block(const ColumnBlock& block, Range rows, int64_t at,
                           bool is_last_tile) const {
    const int64_t count = block.group.size();
    const int64_t limit = block.end;
    const int32_t* const ends = x_.offsets + block.group.begin + 1;
    const auto sums_of = [first = block.sums + at * sizeof(Sum<T>),
                          stride = block.row_bytes](int64_t i) SL_ALWAYS_INLINE {
      return reinterpret_cast<typename Shape::Value*>(first + i * stride);
    };
    std::atomic<int32_t>* const next = block.next;
    const Helpings helpings = helpings_of(block.fetched, count);
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      prefetch_helping(helpings, i);
      const int64_t later = i + 2 < count ? i + 2 : 0;
      SL_UNROLL
      for (size_t byte = 0; byte < sizeof(Sums); byte += kCacheLine)
        prefetch_to_write(reinterpret_cast<uintptr_t>(sums_of(later)) + byte);
      prefetch_entries<T>(x_, next[later].load(std::memory_order_relaxed));

      Total total{};
      SL_UNROLL
      for (int j = 0; j < Shape::kSize; ++j) total.sums.v[j] = sums_of(i)[j];
      int64_t k = next[i].load(std::memory_order_relaxed);
      for (const int64_t end = ends[i]; k < end && add(total, k, limit);) ++k;
      SL_UNROLL
      for (int j = 0; j < Shape::kSize; ++j) sums_of(i)[j] = total.sums.v[j];
      if (is_last_tile) next[i].store(static_cast<int32_t>(k), std::memory_order_relaxed);
    }
    for (int64_t i = rows.begin; limit == x_.features && i < rows.end; ++i) {
      if (is_last_tile && next[i].load(std::memory_order_relaxed) != ends[i]) return false;
      result_.write(block.group.begin + i, 0, tile_, sums_of(i));
    }
    return true;
  }

 private:
  static constexpr int64_t kBytes = Shape::kElements * sizeof(Weight);
  static constexpr auto kOrder = kShuffled<Shape::kSize, kBytes / Shape::kSize>;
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

  template <bool kIsNear>
  SL_INLINE void prefetch_weights(int64_t column) const {
    const uintptr_t address = row_address(weight_, column, width());
    SL_UNROLL
    for (int i = 0; i < Shape::kSize; ++i) prefetch_with_vector<kIsNear>(address, kOrder[i]);
  }

  // The lines of the tile at `address` that go with vector number `i`.
  template <bool kIsNear>
  SL_INLINE void prefetch_with_vector(uintptr_t address, int i) const {
    const auto fetch = [address](int64_t byte) SL_ALWAYS_INLINE {
      kIsNear ? prefetch_near(address + byte) : prefetch(address + byte);
    };
    if (const int64_t byte = i * (kBytes / Shape::kSize); byte % kCacheLine == 0) fetch(byte);
    if (i < Shape::kSize - 1) return;
    // Among many lines, one that may be a repeat costs less than the branch.
    if (Shape::kElements > 1 && (kBytes >= 8 * kCacheLine || straddles_)) fetch(last_byte_);
    if constexpr (kIsQuantized) fetch(rest_of_row_ - 1);
  }

  // The weights of some columns, to be prefetched in equal parts. Whole rows go line after line,
  // since the processor then helps.
  struct Helpings {
    int64_t first_column;
    bool are_lines;
    int64_t size;
  };

  SL_INLINE Helpings helpings_of(Range columns, int64_t count) const {
    const int64_t row_bytes = width_ * sizeof(Weight);
    if (last_byte_ + 1 < row_bytes) return {columns.begin, false, ceil_div(columns.size(), count)};
    return {columns.begin, true, ceil_div(columns.size() * row_bytes, count * kCacheLine)};
  }

  SL_INLINE void prefetch_helping(const Helpings& helpings, int64_t number) const {
    const Range own{number * helpings.size, (number + 1) * helpings.size};
    if (helpings.are_lines) {
      const uintptr_t first = row_address(weight_, helpings.first_column, width_);
      for (int64_t line = own.begin; line < own.end; ++line) prefetch(first + line * kCacheLine);
    } else {
      for (int64_t i = own.begin; i < own.end; ++i)
        prefetch_weights<false>(helpings.first_column + i);
    }
  }

  SL_INLINE typename Shape::Value read(const Weight* row, int i) const {
    // A row's scale follows its codes, so a whole vector may still be within the row.
    if constexpr (kIsQuantized && std::is_same_v<Shape, MaskedTile<T>> &&
                  kLanes<T> <= kRowScaleBytes) {
      return load(row);
    } else {
      return tile_.read(row, i);
    }
  }

  // Returns false, having added nothing, unless the entry's column is in [0, limit).
  template <Fetch kFetch = Fetch::kNever>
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
    uintptr_t later = 0;
    if constexpr (kFetch == Fetch::kOnce) {
      later = row_address(weight_, column_at<Index>(x_, k + ahead_), width());
    } else if constexpr (kFetch == Fetch::kTwice) {
      prefetch_weights<false>(column_at<Index>(x_, k + ahead_));
      prefetch_weights<true>(column_at<Index>(x_, k + again_));
    }
    SL_UNROLL
    for (int j = 0; j < Shape::kSize; ++j) {
      const int i = kFetch == Fetch::kNever ? j : kOrder[j];
      // A burst of prefetches would hold up the loads behind it.
      if constexpr (kFetch == Fetch::kOnce) prefetch_with_vector<true>(later, i);
      total.sums.v[i] = multiply_add(value, read(row, i), total.sums.v[i]);
    }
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
      if (again_ == 0 ? !add_until<kCount, Fetch::kOnce>(totals, k, until)
                      : !add_until<kCount, Fetch::kTwice>(totals, k, until))
        return false;
    }
    return add_until<kCount, Fetch::kNever>(totals, k, end);
  }

  // Takes those at the front of `rows` that end by entry `until`. A short row has few instructions
  // but these, so whatever is the same for all rows is decided outside the loop.
  template <Fetch kFetch>
  SL_INLINE bool plain_rows(Range& rows, int64_t until) const {
    auto out = result_.from(rows.begin, tile_);
    if (x_.has_one_in_each_row) {
      for (const int64_t end = std::min(rows.end, until); rows.begin < end; ++rows.begin) {
        Total total{};
        if (!add<kFetch>(total, rows.begin, x_.features)) return false;
        out.write_next(total.sums.v);
      }
      return true;
    }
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
  int64_t again_;
  int64_t fetches_until_;  // the entries before this one have another that far ahead
  bool straddles_;         // whether a tile may end in a line that its vectors do not start in
  Result<T> result_;
  Shape tile_;
};

// Calls body(index, its outputs, tile) for each tile of `outputs`, until one returns false.
template <class T, class Weight, class Body>
SL_INLINE bool for_each_tile(const Rows& x, Range outputs, const Body& body) {
  constexpr int kMostVectorsApart = std::is_same_v<Weight, float> ? kWidestTile<T> : 2;
  const Stretches<T, kWidestTile<T>> tiles(outputs);
  for (int64_t i = 0; i < tiles.count(); ++i) {
    const Range own = tiles[i];
    const auto run = [&]<class Shape>(Shape tile) {
      return with_index_for<Shape, kMostVectorsApart>(
          x, [&](auto index) { return body(index, own, tile); });
    };
    if (!with_tile<T, kWidestTile<T>, Weight>(own.size(), run)) return false;
  }
  return true;
}

}  // namespace sl::cpu::SL_ISA
