// A team for each index. Its first lane claims the row by swapping its stamp, so that of
// all the teams with that index only one applies the drift.
#include "core/arithmetic.h"
#include "cuda/elements.cuh"
#include "cuda/operations.h"
#include "cuda/rows.h"

namespace sl::cuda {
namespace {

template <class T, int kPack>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    catch_up_rows(const CatchUp op, const Team team) {
  const int64_t k = int64_t{blockIdx.x} * team.in_block() + (threadIdx.x >> team.shift());
  const uint32_t lane = threadIdx.x & (team.width_lanes() - 1);
  int64_t row = -1;
  if (k < op.indices.size) row = op.indices.data == nullptr ? k : number_at(op.indices, k);

  // The other lanes add zeros, so the sum tells them what the first found.
  Pack<int32_t, 1> stamp{};
  if (lane == 0) {
    const bool is_due = in_range(row, op.tensors.weight.rows) && op.stamps[row] != op.steps;
    stamp.v[0] = is_due ? atomicExch(op.stamps + row, op.steps) : -1;
  }
  sum_across_lanes(stamp, 0, team.shift());
  if (!in_range(stamp.v[0], op.steps)) return;

  const auto by = op.drifts[stamp.v[0]].template as<T>();
  const int64_t width = op.tensors.weight.width;
  for (int64_t output = lane * kPack; output < width; output += kPack << team.shift()) {
    change_pack<T, kPack>(op.tensors, row * width + output, [&](Element<T>& x, int /*i*/) {
      drift(x, by, op.tensors.second != nullptr, SquareRoot{});
    });
  }
}

template <class T, int kPack>
void launch_for(Pack<T, kPack> /*kind*/, const CatchUp& op, Stream stream) {
  if constexpr (std::is_floating_point_v<T>) {
    const Team team = team_across(op.tensors.weight.width / kPack);
    launch(catch_up_rows<T, kPack>, ceil_div(op.indices.size, team.in_block()), 0, stream, op,
           team);
  } else {
    refuse_type();
  }
}

}  // namespace

void catch_up(const CatchUp& op, const Context& context) {
  with_pack(op.tensors.weight.type, pack_for(op.tensors, nullptr),
            [&](auto kind) { launch_for(kind, op, context.stream); });
}

}  // namespace sl::cuda
