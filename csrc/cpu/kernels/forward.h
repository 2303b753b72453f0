// Each output row is summed entry by entry in stored order. However
// the work is cut up, every element therefore sees the same additions in the same order.
#pragma once

#include <algorithm>

#include "core/quantized.h"
#include "cpu/kernels/forward_one_output.h"
#include "cpu/kernels/forward_sweep.h"
#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"
#include "cpu/kernels/write_result.h"

namespace sl::cpu::SL_ISA {

// So many codes of an int8 row are fetched together, for the tiles that will read them.
inline constexpr int64_t kFetchedCodes = 32 * kCacheLine;

// Computes the outputs from `first_output` on that fit one tile. `Weight` is T or int8_t.
template <class T, class Index, class Shape, class Weight = T>
class ForwardTile {
 public:
  ForwardTile(const ForwardPlan& plan, int64_t first_output, Shape tile)
      : plan_(plan), first_output_(first_output), tile_(tile) {}

  bool whole_rows(Range rows) const {
    constexpr int64_t kRowsAhead = 8;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (plan_.strategy.prefetches_output && row + kRowsAhead < rows.end)
        prefetch_output(row + kRowsAhead);
      Sums sums{};
      const Range entries{plan_.x.offsets[row], plan_.x.offsets[row + 1]};
      if (add_entries<true>(sums, entries, plan_.x.features) != entries.end) return false;
      Result<T>(plan_, row, first_output_).write(0, tile_, sums.v);
    }
    return true;
  }

  // Long rows share many columns. A group of rows takes one block of columns at a time, so that
  // the block's weights stay in the core's cache. An unsorted row just waits for later blocks.
  bool by_column_blocks(Range rows) const {
    constexpr int64_t kMostInAGroup =
        std::min<int64_t>(256, (64 << 10) / sizeof(Sums));  // of stack
    const int64_t groups = ceil_div(rows.size(), kMostInAGroup);
    const int32_t* offsets = plan_.x.offsets + rows.begin;
    Sums partial[kMostInAGroup];
    int64_t next[kMostInAGroup];
    for (int64_t group = 0; group < groups; ++group) {
      const auto [first, end] = even_part(rows.size(), group, groups);
      const int64_t count = end - first;
      std::fill_n(partial, count, Sums{});
      std::copy_n(offsets + first, count, next);
      const int64_t fetched_by_a_row = ceil_div(plan_.strategy.block_columns, count);
      for (int64_t limit = 0; limit < plan_.x.features;) {
        limit = std::min(limit + plan_.strategy.block_columns, plan_.x.features);
        for (int64_t i = 0; i < count; ++i) {
          prefetch_weights({limit + i * fetched_by_a_row, limit + (i + 1) * fetched_by_a_row});
          prefetch_entries(next[i + 2 < count ? i + 2 : 0]);
          Sums sums = partial[i];
          next[i] = add_entries<false>(sums, {next[i], offsets[first + i + 1]}, limit);
          partial[i] = sums;
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        if (next[i] != offsets[first + i + 1]) return false;
        Result<T>(plan_, rows.begin + first + i, first_output_).write(0, tile_, partial[i].v);
      }
    }
    return true;
  }

 private:
  using Sums = typename Shape::Sums;

  static constexpr int64_t kElements = Shape::kSize * kLanes<T>;

  static constexpr bool kIsQuantized = std::is_same_v<Weight, int8_t>;

  SL_INLINE const Weight* weight() const {
    return plan_.weight.template row<Weight>(0) + first_output_;
  }

  SL_INLINE void prefetch_weights(Range columns) const {
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      prefetch_row(weight(), column, plan_.weight.width, kElements * sizeof(T));
    }
  }

  SL_INLINE void prefetch_output(int64_t row) const {
    prefetch_row(plan_.out.template row<T>(0) + first_output_, plan_.out_row(row), plan_.out.width,
                 kElements * sizeof(T));
  }

  // A group reads too many rows at once for the processor to foresee.
  SL_INLINE void prefetch_entries(int64_t first) const {
    SL_UNROLL
    for (int64_t k = first; k < first + 48; k += 16) {
      prefetch(row_address(plan_.x.indices.template as<Index>(), k, 1));
      prefetch(row_address(plan_.x.values.template as<T>(), k, 1));
    }
  }

  // Stops at the first entry whose column is not in [0, limit), and returns its position.
  template <bool kPrefetches>
  SL_INLINE int64_t add_entries(Sums& sums, Range entries, int64_t limit) const {
    const auto* indices = plan_.x.indices.template as<Index>();
    const auto* values = plan_.x.values.template as<T>();
    const Weight* weight = this->weight();
    const int64_t width = plan_.weight.width;
    const int64_t rest_of_row = width - first_output_;
    const int64_t fetched_bytes =
        kIsQuantized ? std::min(rest_of_row, kFetchedCodes) : kElements * sizeof(T);
    const Shape tile = tile_;
    const int64_t ahead = plan_.strategy.prefetch_distance;
    const int64_t prefetch_end = ahead > 0 ? plan_.x.nnz() - ahead : 0;
    [[maybe_unused]] Sum<T> offset = 0;  // the same for every output, so it is summed only once
    int64_t k = entries.begin;
    for (; k < entries.end; ++k) {
      const int64_t column = read_once(indices[k]);
      if (!in_range(column, limit)) [[unlikely]]
        break;
      if (kPrefetches && k < prefetch_end) {
        prefetch_row(weight, indices[k + ahead], width, fetched_bytes);
      }
      Sum<T> factor = widen(values[k]);
      if constexpr (kIsQuantized) {
        const RowScale of_row = scale_before(weight + column * width + rest_of_row);
        offset = multiply_add(factor, of_row.offset, offset);
        factor *= of_row.scale;
      }
      const auto value = Shape::spread(factor);
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i) {
        sums.v[i] = multiply_add(value, tile.read(weight + column * width, i), sums.v[i]);
      }
    }
    if constexpr (kIsQuantized) {
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i) sums.v[i] += Shape::spread(offset);
    }
    return k;
  }

  ForwardPlan plan_;
  int64_t first_output_;
  Shape tile_;
};

// The loops prefetch for later entries only, and a small batch may have none.
template <class Weight, class Index>
void prefetch_first_entries(const ForwardPlan& plan, Range rows, Range outputs) {
  const int64_t first = plan.x.offsets[rows.begin];
  const int64_t end =
      std::min<int64_t>(first + plan.strategy.prefetch_distance, plan.x.offsets[rows.end]);
  for (int64_t k = first; k < end; ++k) {
    const int64_t column = plan.x.indices.as<Index>()[k];
    prefetch_row(plan.weight.row<Weight>(0) + outputs.begin, column, plan.weight.width,
                 outputs.size() * sizeof(Weight));
  }
}

template <class T, class Index>
bool forward_typed(const ForwardPlan& plan, Range rows, Range outputs) {
  constexpr int64_t kTileOutputs = kMaxTileVectors * kLanes<T>;
  prefetch_first_entries<T, Index>(plan, rows, outputs);
  if (plan.out.width == 1) return forward_one_output<T, Index>(plan, rows);
  const bool sweeps = plan.strategy.sweeps && outputs.size() > kTileOutputs;
  const int64_t step = sweeps ? kMostSweptOutputs : kTileOutputs;
  for (int64_t first = outputs.begin; first < outputs.end; first += step) {
    const Range pass{first, std::min(first + step, outputs.end)};
    const auto in_registers = [&]<class Shape>(Shape tile) {
      const ForwardTile<T, Index, Shape> kernel(plan, first, tile);
      return plan.strategy.block_columns > 0 ? kernel.by_column_blocks(rows)
                                             : kernel.whole_rows(rows);
    };
    const bool is_done = sweeps ? ForwardSweep<T, Index>(plan, pass).run(rows)
                                : with_tile<T>(pass.size(), in_registers);
    if (!is_done) return false;
  }
  return true;
}

// A tile holds only a line or two of codes. So a few rows at a time take every tile, and find in
// the cache what the first one fetched.
template <class Index>
bool forward_quantized(ForwardPlan plan, Range rows, Range outputs) {
  constexpr int64_t kTileOutputs = kMaxTileVectors * kLanes<float>;
  constexpr int64_t kEntriesInAGroup = 64;
  prefetch_first_entries<int8_t, Index>(plan, rows, outputs);
  const int64_t distance = plan.strategy.prefetch_distance;
  const int32_t* offsets = plan.x.offsets;
  for (Range group{rows.begin, rows.begin}; group.end < rows.end;) {
    group = {group.end, outputs.size() > kTileOutputs ? group.end + 1 : rows.end};
    while (group.end < rows.end && offsets[group.end] - offsets[group.begin] < kEntriesInAGroup) {
      ++group.end;
    }
    for (int64_t first = outputs.begin; first < outputs.end; first += kTileOutputs) {
      plan.strategy.prefetch_distance = (first - outputs.begin) % kFetchedCodes == 0 ? distance : 0;
      const auto in_registers = [&]<class Shape>(Shape tile) {
        return ForwardTile<float, Index, Shape, int8_t>(plan, first, tile).whole_rows(group);
      };
      if (!with_tile<float>(std::min(kTileOutputs, outputs.end - first), in_registers))
        return false;
    }
  }
  return true;
}

inline bool forward(const ForwardPlan& plan, Range rows, Range outputs) {
  if (plan.weight.type == Type::kInt8) {
    return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
      return forward_quantized<Index>(plan, rows, outputs);
    });
  }
  return with_real_type(plan.out.type, [&]<class T>(T) {
    return with_index_type(plan.x.indices.type, [&]<class Index>(Index) {
      return forward_typed<T, Index>(plan, rows, outputs);
    });
  });
}

}  // namespace sl::cpu::SL_ISA
