// A team of lanes (see plan.h) sums one slab of one output row. Each lane holds a pack of outputs
// and takes every so many of the row's entries; shuffles then add the lanes of the same outputs.
//
// A long row would hold up the whole GPU, so the entries are also cut into equal tiles. At most two
// long rows meet a tile: one that continues into it and one that starts in it. A warp for each
// writes its part to a fixed slot, and a second kernel adds a row's slots in a fixed order.
#include <stdexcept>

#include "core/arithmetic.h"
#include "core/quantized.h"
#include "cuda/forward.h"
#include "cuda/operations.h"
#include "cuda/pack.cuh"
#include "cuda/rows.h"

namespace sl::cuda {
namespace {

constexpr int32_t kNoRow = -1;

struct Workspace {
  void* slots;            // the continuing parts of each tile, then the starting parts
  int32_t* starting_row;  // the long row that starts in each tile
};

// One thread's view of its slab. `Weight` is T or int8_t.
template <class T, int kPack, class Weight = T>
class Lane {
 public:
  using Sums = Pack<Sum<T>, kPack>;

  __device__ Lane(const Product& op, const ForwardPlan& plan, uint32_t slab)
      : op_(op),
        plan_(plan),
        pack_(int64_t{slab} * plan.team.width_lanes() + place(0, plan.team.width_shift)) {}

  // The given bits of the thread's number.
  __device__ static uint32_t place(int from, int bits) {
    return (threadIdx.x >> from) & ((1U << bits) - 1);
  }

  __device__ static bool leads(Team team) { return place(team.width_shift, team.entry_shift) == 0; }

  __device__ Sums sum_entries(Span entries, Team team) const {
    Sums sums{};
    const uint32_t step = team.entry_lanes();
    const uint32_t end = has_outputs() ? entries.end : 0;
    for (uint32_t k = entries.begin + place(team.width_shift, team.entry_shift); k < end;
         k += kLoadsInFlight * step) {
      add_entries(sums, k, step, end);
    }
    sum_across_lanes(sums, team.width_shift, team.shift());
    return sums;
  }

  __device__ Sums& slot(Workspace workspace, uint32_t number) const {
    const int64_t packs = int64_t{plan_.slabs} * plan_.team.width_lanes();
    return static_cast<Sums*>(workspace.slots)[number * packs + pack_];
  }

  // Scales, adds the bias and rounds once.
  __device__ void write_result(uint32_t row, Sums sums) const {
    if (!has_outputs()) return;
    const bool has_bias = op_.bias.rows > 0;
    const Elements bias = has_bias ? in_row(op_.bias, op_.bias.rows > 1 ? row : 0) : Elements{};
    Elements result;
    SL_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const Sum<T> product = static_cast<Sum<T>>(op_.alpha) * sums.v[i];
      const auto beta = static_cast<Sum<T>>(op_.beta);
      result.v[i] = narrow<T>(has_bias ? multiply_add(beta, widen(bias.v[i]), product) : product);
    }
    in_row(op_.out, op_.out_rows != nullptr ? op_.out_rows[row] : row) = result;
  }

  __device__ void write_padding(uint32_t row) const {
    if (!has_outputs()) return;
    Elements zeros;
    SL_UNROLL
    for (int i = 0; i < kPack; ++i) zeros.v[i] = narrow<T>(static_cast<Sum<T>>(-0.0));
    in_row(op_.out, row) = zeros;
  }

 private:
  using Elements = Pack<T, kPack>;

  static constexpr bool kIsQuantized = std::is_same_v<Weight, int8_t>;

  __device__ bool has_outputs() const { return pack_ * kPack < op_.out.width; }

  template <class Stored = T>
  __device__ Pack<Stored, kPack>& in_row(const Matrix& matrix, int64_t row) const {
    return pack_at<kPack>(matrix.row<Stored>(row) + pack_ * kPack);
  }

  // A branch around each load would make the next wait for it. So positions past the end load the
  // last entry again, and a bad column becomes the number of features.
  template <class Index>
  __device__ void load_columns(uint32_t* columns, uint32_t first, uint32_t step,
                               uint32_t end) const {
    SL_UNROLL
    for (int j = 0; j < kLoadsInFlight; ++j) {
      using Unsigned = std::make_unsigned_t<Index>;
      const Unsigned column = op_.x.indices.as<Unsigned>()[least(first + j * step, end - 1)];
      columns[j] = static_cast<uint32_t>(least(column, static_cast<Unsigned>(op_.x.features)));
    }
  }

  // Separate loops, so that all the loads of each are in flight together.
  __device__ void add_entries(Sums& sums, uint32_t first, uint32_t step, uint32_t end) const {
    uint32_t columns[kLoadsInFlight];
    Sum<T> values[kLoadsInFlight];
    Pack<Weight, kPack> weights[kLoadsInFlight] = {};
    RowScale scales[kLoadsInFlight] = {};
    SL_UNROLL
    for (int j = 0; j < kLoadsInFlight; ++j) {
      values[j] = widen(op_.x.values.as<T>()[least(first + j * step, end - 1)]);
    }
    if (op_.x.indices.type == Type::kInt32) {
      load_columns<int32_t>(columns, first, step, end);
    } else {
      load_columns<int64_t>(columns, first, step, end);
    }
    SL_UNROLL
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const bool exists = first + j * step < end;
      const bool is_valid = columns[j] < static_cast<uint32_t>(op_.x.features);
      if (exists && is_valid) weights[j] = in_row<Weight>(op_.weight, columns[j]);
      if (kIsQuantized && exists && is_valid) {
        scales[j] = scale_before(op_.weight.row<int8_t>(int64_t{columns[j]} + 1));
      }
      values[j] = !exists ? 0 : is_valid ? values[j] : NAN;
    }
    SL_UNROLL
    for (int j = 0; j < kLoadsInFlight; ++j) {
      SL_UNROLL
      for (int i = 0; i < kPack; ++i) {
        Sum<T> weight = widen(weights[j].v[i]);
        if constexpr (kIsQuantized)
          weight = multiply_add(weight, scales[j].scale, scales[j].offset);
        sums.v[i] = multiply_add(values[j], weight, sums.v[i]);
      }
    }
  }

  const Product& op_;
  const ForwardPlan& plan_;
  int64_t pack_;  // its number along the row
};

__device__ uint32_t rows_in_use(const Product& op) {
  return op.rows_in_use != nullptr ? *op.rows_in_use : static_cast<uint32_t>(op.x.rows());
}

// A team with no row to sum still joins in its warp's shuffles.
template <class Lane>
__device__ void sum_short_row(const Product& op, const ForwardPlan& plan, const Lane& lane,
                              uint32_t row) {
  const bool exists = row < rows_in_use(op);
  const Span entries = exists ? entries_of(op.x, row) : Span{};
  const bool is_short = entries.size() <= plan.tile;
  const auto sums = lane.sum_entries(is_short ? entries : Span{}, plan.team);
  if (!lane.leads(plan.team)) return;
  if (exists && is_short) lane.write_result(row, sums);
  if (!exists && op.pads && row < op.x.rows()) lane.write_padding(row);
}

template <class Lane>
__device__ void sum_part_of_long_row(const Product& op, const ForwardPlan& plan, const Lane& lane,
                                     Workspace workspace, uint32_t slot, bool is_first_slab) {
  const bool starts = slot >= plan.tiles;
  const uint32_t tile = starts ? slot - plan.tiles : slot;
  const uint32_t begin = tile * plan.tile;
  const uint32_t end = least(begin + plan.tile, static_cast<uint32_t>(op.x.nnz()));

  // A long row that starts in a tile reaches the tile's last entry.
  const uint32_t rows = rows_in_use(op);
  const uint32_t row = row_of(op.x, starts ? end - 1 : begin, 0, rows);
  const Span entries = rows > 0 ? entries_of(op.x, row) : Span{};
  const bool found = entries.size() > plan.tile && starts == (entries.begin >= begin);
  if (starts && is_first_slab && lane.place(0, kWarpShift) == 0) {
    workspace.starting_row[tile] = found ? static_cast<int32_t>(row) : kNoRow;
  }

  const Team warp = plan.team.whole_warp();
  const Span part{starts ? entries.begin : begin, least(entries.end, end)};
  const auto sums = lane.sum_entries(found ? part : Span{}, warp);
  if (found && lane.leads(warp)) lane.slot(workspace, slot) = sums;
}

// The slab changes slowest, so that its part of the weight can stay in the L2 cache. Within a slab
// the tiles come first, as they take longest.
template <class T, int kPack, class Weight>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    sum_rows(const Product op, const ForwardPlan plan, const Workspace workspace) {
  const uint32_t slab = blockIdx.x / (plan.tile_blocks + plan.row_blocks);
  const uint32_t block = blockIdx.x % (plan.tile_blocks + plan.row_blocks);
  const Lane<T, kPack, Weight> lane(op, plan, slab);
  if (block >= plan.tile_blocks) {
    const uint32_t first_row = (block - plan.tile_blocks) * plan.team.in_block();
    sum_short_row(op, plan, lane, first_row + (threadIdx.x >> plan.team.shift()));
    return;
  }
  const uint32_t slot = block * kWarpsInBlock + threadIdx.x / kWarp;
  if (slot < 2 * plan.tiles) sum_part_of_long_row(op, plan, lane, workspace, slot, slab == 0);
}

// A block for each tile and slab. Its lanes share the slots of the long row that starts there.
template <class T, int kPack>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    finish_long_rows(const Product op, const ForwardPlan plan, const Workspace workspace) {
  using Sums = typename Lane<T, kPack>::Sums;
  const uint32_t tile = blockIdx.x % plan.tiles;
  const int32_t row = workspace.starting_row[tile];
  if (row == kNoRow) return;

  const Lane<T, kPack> lane(op, plan, blockIdx.x / plan.tiles);
  const Team warp = plan.team.whole_warp();
  const uint32_t end = (entries_of(op.x, row).end + plan.tile - 1) / plan.tile;
  Sums sums{};
  for (uint32_t i = tile + (threadIdx.x >> warp.width_shift); i < end;
       i += kBlock >> warp.width_shift) {
    sums += lane.slot(workspace, i == tile ? plan.tiles + tile : i);
  }
  sum_across_lanes(sums, warp.width_shift, kWarpShift);

  Sums* of_thread = shared_memory<Sums>();
  of_thread[threadIdx.x] = sums;
  __syncthreads();
  if (threadIdx.x >> warp.width_shift != 0) return;
  for (int other = 1; other < kWarpsInBlock; ++other)
    sums += of_thread[other * kWarp + threadIdx.x];
  lane.write_result(row, sums);
}

template <class T, int kPack>
void launch_both(Pack<T, kPack> /*kind*/, const Product& op, const ForwardPlan& plan,
                 const Context& context) {
  constexpr int kSumBytes = sizeof(Pack<Sum<T>, kPack>);
  Workspace workspace{};
  if (plan.tiles > 0) {
    const auto buffers = context.buffers(plan.partial_packs() * kSumBytes, int64_t{4} * plan.tiles);
    workspace = {buffers[0], static_cast<int32_t*>(buffers[1])};
  }
  auto* sum = sum_rows<T, kPack, T>;
  if constexpr (std::is_same_v<T, float>) {
    if (op.weight.type == Type::kInt8) sum = sum_rows<T, kPack, int8_t>;
  }
  launch(sum, plan.blocks(), 0, context.stream, op, plan, workspace);
  launch(finish_long_rows<T, kPack>, int64_t{plan.tiles} * plan.slabs, kBlock * kSumBytes,
         context.stream, op, plan, workspace);
}

}  // namespace

void run_forward(const Product& op, const Context& context) {
  const int64_t width = op.out.width;
  if (width == 0 || op.x.rows() == 0) return;
  // A pack of codes is at most four bytes, and so is as aligned as the scales must be.
  const bool is_quantized = op.weight.type == Type::kInt8;
  if (is_quantized && reinterpret_cast<uintptr_t>(op.weight.data) % alignof(RowScale) != 0) {
    throw std::invalid_argument("an int8 weight on a GPU must be aligned to four bytes; clone it");
  }
  const void* weight = is_quantized ? nullptr : op.weight.data;
  const Packing packing = plan_packing(op.out.type, width, {weight, op.bias.data, op.out.data});
  const ForwardPlan plan = plan_forward(op.x.rows(), op.x.nnz(), width, packing);
  with_pack(op.out.type, plan.pack, [&](auto kind) { launch_both(kind, op, plan, context); });
}

void forward(const Forward& op, const Context& context) { run_forward({op}, context); }

}  // namespace sl::cuda
