#include "cuda/plan.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "core/arithmetic.h"

namespace sl::cuda {
namespace {

// About as many as a large GPU runs at once.
constexpr int64_t kBusyWarps = 8192;

// The least shift, up to `most`, for which 1 << shift reaches `count`.
int shift_for(int64_t count, int most) {
  const auto below = static_cast<uint64_t>(std::max<int64_t>(count, 1) - 1);
  return std::min(static_cast<int>(std::bit_width(below)), most);
}

}  // namespace

uint32_t checked_blocks(int64_t blocks) {
  if (blocks > INT32_MAX) throw std::length_error("too large for one launch; use fewer rows");
  return static_cast<uint32_t>(blocks);
}

Team team_across(int64_t packs) { return {shift_for(packs, kWarpShift), 0}; }

Packing plan_packing(Type type, int64_t width, std::initializer_list<const void*> addresses) {
  const auto lowest_bit = [&](uint64_t bits) {
    return static_cast<int>((int64_t{1} << std::countr_zero(bits)) / size_of(type));
  };
  const uint64_t row_bits = kMostPackBytes | static_cast<uint64_t>(width * size_of(type));
  uint64_t all_bits = row_bits;
  for (const void* address : addresses) all_bits |= reinterpret_cast<uintptr_t>(address);
  return {lowest_bit(row_bits), lowest_bit(all_bits)};
}

ForwardPlan plan_forward(int64_t rows, int64_t nnz, int64_t width, Packing packing) {
  constexpr int64_t kLeastTile = 128;
  constexpr int64_t kLeastTileEntriesInLane = 32;

  // Lanes that the width leaves over share the row's entries, if an average row has enough to keep
  // their loads in flight. Otherwise they take other rows.
  Team team = team_across(width / packing.widest);
  const int64_t mean_length = nnz / std::max<int64_t>(rows, 1);
  team.entry_shift = shift_for(mean_length / kLoadsInFlight, kWarpShift - team.width_shift);

  // A row no longer than a warp's fair share of the work cannot hold up the rest for long.
  const int64_t widest_slabs = ceil_div(width / packing.widest, team.width_lanes());
  const int64_t share = ceil_div(nnz, std::max<int64_t>(kBusyWarps / widest_slabs, 1));
  const int64_t tile = std::max({share, kLeastTile, kLeastTileEntriesInLane * team.entry_lanes()});
  const int64_t tiles = nnz > tile ? ceil_div(nnz, tile) : 0;

  return {.pack = packing.pack,
          .team = team,
          .slabs = checked_blocks(ceil_div(width / packing.pack, team.width_lanes())),
          .tile = static_cast<uint32_t>(tile),
          .tiles = static_cast<uint32_t>(tiles),
          .tile_blocks = checked_blocks(ceil_div(2 * tiles, kWarpsInBlock)),
          .row_blocks = checked_blocks(ceil_div(rows, team.in_block()))};
}

ValuesGradientPlan plan_values_gradient(int64_t nnz, int64_t width, Packing packing) {
  constexpr int64_t kMostRounds = 8;
  const Team team = team_across(width / packing.widest);
  // A team searches for its first row, and more entries share that cost, until the GPU idles.
  const int64_t busy_teams = kBusyWarps * (kWarp >> team.shift());
  const int64_t rounds = std::clamp<int64_t>(nnz / kLoadsInFlight / busy_teams, 1, kMostRounds);
  const int64_t entries = rounds * kLoadsInFlight;
  return {packing, team, static_cast<uint32_t>(entries), ceil_div(nnz, entries * team.in_block())};
}

}  // namespace sl::cuda
