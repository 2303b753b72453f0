// Each output row is summed a tile at a time in registers, entry by entry in stored order. However
// the work is cut up, every element therefore sees the same additions in the same order.
#pragma once

#include <algorithm>

#include "cpu/kernels/forward_one_output.h"
#include "cpu/kernels/table.h"
#include "cpu/kernels/vector.h"
#include "cpu/kernels/write_result.h"

namespace sl::cpu::SL_ISA {

inline constexpr int64_t kMostTilesInTurns = 8;

// Computes the outputs from `first_output` on that fit one tile.
template <class T, class Index, class Shape>
class ForwardTile {
 public:
  ForwardTile(const ForwardPlan& plan, int64_t first_output, Shape tile)
      : plan_(plan), first_output_(first_output), tile_(tile) {}

  bool whole_rows(Range rows) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      Sums sums{};
      const Range entries{plan_.x.offsets[row], plan_.x.offsets[row + 1]};
      if (add_entries(sums, entries, plan_.x.features) != entries.end) return false;
      write_result<T>(plan_, row, first_output_, tile_, sums.v);
    }
    return true;
  }

  // Weights come from memory faster in long runs, so several tiles take turns, a few entries at a
  // time, and wait in the L1 cache in between.
  bool whole_rows_in_turns(Range rows, int64_t tiles) const {
    constexpr int64_t kTurn = 12;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      Sums waiting[kMostTilesInTurns];
      const Range entries{plan_.x.offsets[row], plan_.x.offsets[row + 1]};
      for (int64_t k = entries.begin; k == entries.begin || k < entries.end; k += kTurn) {
        const Range turn{k, std::min(k + kTurn, entries.end)};
        for (int64_t i = 0; i < tiles; ++i) {
          Sums sums = k == entries.begin ? Sums{} : waiting[i];
          if (add_entries(sums, turn, plan_.x.features, i) != turn.end) return false;
          if (turn.end == entries.end) {
            write_result<T>(plan_, row, first_output_ + i * kElements, tile_, sums.v);
          } else {
            waiting[i] = sums;
          }
        }
      }
    }
    return true;
  }

  // Long rows share many columns. A group of rows takes one block of columns at a time, so that
  // the block's weights stay in the core's cache. An unsorted row just waits for later blocks.
  bool by_column_blocks(Range rows) const {
    constexpr int64_t kGroup = 128;
    const int32_t* offsets = plan_.x.offsets;
    for (int64_t first = rows.begin; first < rows.end; first += kGroup) {
      const int64_t count = std::min(kGroup, rows.end - first);
      Sums partial[kGroup];
      int64_t next[kGroup];
      for (int64_t i = 0; i < count; ++i) {
        partial[i] = Sums{};
        next[i] = offsets[first + i];
      }
      for (int64_t limit = 0; limit < plan_.x.features;) {
        limit = std::min(limit + plan_.block_columns, plan_.x.features);
        for (int64_t i = 0; i < count; ++i) {
          Sums sums = partial[i];
          next[i] = add_entries(sums, {next[i], offsets[first + i + 1]}, limit);
          partial[i] = sums;
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        if (next[i] != offsets[first + i + 1]) return false;
        write_result<T>(plan_, first + i, first_output_, tile_, partial[i].v);
      }
    }
    return true;
  }

 private:
  struct Sums {
    typename Shape::Value v[Shape::kSize];
  };

  static constexpr int64_t kElements = Shape::kSize * kLanes<T>;

  // Stops at the first entry whose column is not in [0, limit), and returns its position.
  SL_INLINE int64_t add_entries(Sums& sums, Range entries, int64_t limit,
                                int64_t tile_number = 0) const {
    const auto* indices = plan_.x.indices.template as<Index>();
    const auto* values = plan_.x.values.template as<T>();
    const T* weight = plan_.weight.template row<T>(0) + first_output_ + tile_number * kElements;
    const int64_t width = plan_.weight.width;
    const Shape tile = tile_;
    const int64_t ahead = plan_.prefetch_distance;
    const int64_t prefetch_end = ahead > 0 ? plan_.x.nnz() - ahead : 0;
    int64_t k = entries.begin;
    for (; k < entries.end; ++k) {
      const int64_t column = read_once(indices[k]);
      if (!in_range(column, limit)) [[unlikely]]
        break;
      if (k < prefetch_end) prefetch_row(weight, indices[k + ahead], width, kElements * sizeof(T));
      const auto value = Shape::spread(widen(values[k]));
      SL_UNROLL
      for (int i = 0; i < Shape::kSize; ++i) {
        sums.v[i] = multiply_add(value, tile.read(weight + column * width, i), sums.v[i]);
      }
    }
    return k;
  }

  ForwardPlan plan_;
  int64_t first_output_;
  Shape tile_;
};

template <class T, class Index>
bool forward_typed(const ForwardPlan& plan, Range rows) {
  constexpr int64_t kStep = kMaxTileVectors * kLanes<T>;
  const int64_t width = plan.out.width;
  if (width == 1) return forward_one_output<T, Index>(plan, rows);
  int64_t first = 0;
  while (plan.long_runs && width - first >= 2 * kStep) {
    using Full = Tile<T, kMaxTileVectors>;
    const int64_t tiles = std::min((width - first) / kStep, kMostTilesInTurns);
    const ForwardTile<T, Index, Full> kernel(plan, first, Full(kStep));
    if (!kernel.whole_rows_in_turns(rows, tiles)) return false;
    first += tiles * kStep;
  }
  for (; first < width; first += kStep) {
    const auto run = [&]<class Shape>(Shape tile) {
      const ForwardTile<T, Index, Shape> kernel(plan, first, tile);
      return plan.block_columns > 0 ? kernel.by_column_blocks(rows) : kernel.whole_rows(rows);
    };
    if (!with_tile<T>(std::min(kStep, width - first), run)) return false;
  }
  return true;
}

inline bool forward(const ForwardPlan& plan, Range rows) {
  return with_real_type(plan.out.type, [&]<class T>(T) {
    return with_index_type(plan.x.indices.type,
                           [&]<class Index>(Index) { return forward_typed<T, Index>(plan, rows); });
  });
}

}  // namespace sl::cpu::SL_ISA
