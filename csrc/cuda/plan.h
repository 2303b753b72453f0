// From the sizes of a problem to the shape of its launches. Plain host code.
//
// A plan depends on nothing about the GPU, and the order of its sums not even on alignment, so the
// same inputs give the same bits.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/views.h"

namespace sl::cuda {

inline constexpr int kWarpShift = 5;
inline constexpr int kWarp = 1 << kWarpShift;
inline constexpr int kBlock = 128;
inline constexpr int kWarpsInBlock = kBlock / kWarp;
// Without such a bound, ptxas spills registers to fit one more block on a multiprocessor.
inline constexpr int kLeastResidentBlocks = 4;
inline constexpr int kMostPackBytes = 16;
inline constexpr int kLoadsInFlight = 4;

// The lanes of a warp that work on one row: a grid of outputs by entries, each a power of two.
struct Team {
  int width_shift;
  int entry_shift;

  SL_INLINE int width_lanes() const { return 1 << width_shift; }
  SL_INLINE int entry_lanes() const { return 1 << entry_shift; }
  SL_INLINE int shift() const { return width_shift + entry_shift; }
  SL_INLINE int in_block() const { return kBlock >> shift(); }
  SL_INLINE Team whole_warp() const { return {width_shift, kWarpShift - width_shift}; }
};

// A lane for each pack of a row, up to a warp.
Team team_across(int64_t packs);

// How the lanes cover a row of a matrix.
struct Packing {
  int widest;  // elements in the largest load that divides the row
  int pack;    // elements in the largest that the addresses also allow
};

Packing plan_packing(Type type, int64_t width, std::initializer_list<const void*> addresses);

struct ForwardPlan {
  int pack;
  Team team;
  uint32_t slabs;        // a team covers one slab of the width
  uint32_t tile;         // entries in a tile; a row with more is long
  uint32_t tiles;        // 0 if no row can be long
  uint32_t tile_blocks;  // for each slab
  uint32_t row_blocks;   // for each slab

  int64_t blocks() const { return int64_t{slabs} * (tile_blocks + row_blocks); }
  int64_t partial_packs() const { return int64_t{2} * tiles * slabs * team.width_lanes(); }
};

// `rows` may be an upper bound. `width` must not be 0.
ForwardPlan plan_forward(int64_t rows, int64_t nnz, int64_t width, Packing packing);

struct ValuesGradientPlan {
  Packing packing;
  Team team;
  uint32_t entries_in_team;
  int64_t blocks;
};

ValuesGradientPlan plan_values_gradient(int64_t nnz, int64_t width, Packing packing);

// Throws if one launch cannot have that many.
uint32_t checked_blocks(int64_t blocks);

}  // namespace sl::cuda
