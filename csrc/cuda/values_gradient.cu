// A team of lanes spans the width and takes a stretch of adjacent entries, whatever rows they are
// in, a few at a time. Each lane sums its share of each dot product, and shuffles add the shares.
#include "core/arithmetic.h"
#include "cuda/operations.h"
#include "cuda/pack.cuh"
#include "cuda/rows.h"

namespace sl::cuda {
namespace {

// The two rows to multiply for an entry; null if there is no such entry or its column is bad.
template <class T>
struct Factors {
  T* upstream;
  T* weight;
};

template <class T, int kPack>
__device__ void add_products(Pack<Sum<T>, kLoadsInFlight>& sums, const Factors<T>* factors,
                             int64_t first) {
  Pack<T, kPack> upstream[kLoadsInFlight] = {};
  Pack<T, kPack> weight[kLoadsInFlight] = {};
  SL_UNROLL
  for (int j = 0; j < kLoadsInFlight; ++j) {
    if (factors[j].weight == nullptr) continue;
    upstream[j] = pack_at<kPack>(factors[j].upstream + first);
    weight[j] = pack_at<kPack>(factors[j].weight + first);
  }
  SL_UNROLL
  for (int j = 0; j < kLoadsInFlight; ++j) {
    SL_UNROLL
    for (int i = 0; i < kPack; ++i) {
      sums.v[j] = multiply_add(widen(upstream[j].v[i]), widen(weight[j].v[i]), sums.v[j]);
    }
  }
}

template <class T, int kPack>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    dot_entries(const ValuesGradient op, const ValuesGradientPlan plan) {
  const uint32_t lane = threadIdx.x & (plan.team.width_lanes() - 1);
  const uint32_t team = blockIdx.x * plan.team.in_block() + (threadIdx.x >> plan.team.shift());
  const auto rows = static_cast<uint32_t>(op.x.rows());
  const int widest = plan.packing.widest;
  const int64_t stored = rows > 0 ? least(number_at(op.x.offsets, rows), op.x.nnz()) : 0;
  uint32_t row = 0;

  // Every team makes the same number of rounds, because a warp shuffles together.
  for (uint32_t done = 0; done < plan.entries_in_team; done += kLoadsInFlight) {
    const uint32_t first = team * plan.entries_in_team + done;
    Factors<T> factors[kLoadsInFlight] = {};
    Pack<Sum<T>, kLoadsInFlight> sums{};
    SL_UNROLL
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const uint32_t k = first + j;
      if (k >= stored) continue;
      const auto has_ended = [&] {
        return row + 1 < rows && k >= number_at(op.x.offsets, row + 1);
      };
      if (has_ended()) ++row;
      if (has_ended()) row = row_of(op.x, k, row, rows);
      const int64_t column = number_at(op.x.indices, k);
      if (in_range(column, op.x.features)) {
        factors[j] = {op.upstream.row<T>(row), op.weight.row<T>(column)};
      } else {
        sums.v[j] = NAN;
      }
    }

    // A lane's share is the same outputs even where alignment forces smaller packs.
    SL_ROLLED
    for (int64_t i = lane * widest; i < op.weight.width; i += widest << plan.team.width_shift) {
      SL_ROLLED
      for (int j = 0; j < widest; j += kPack) add_products<T, kPack>(sums, factors, i + j);
    }
    sum_across_lanes(sums, 0, plan.team.width_shift);

    SL_UNROLL
    for (int j = 0; j < kLoadsInFlight; ++j) {
      if (lane != 0 || first + j >= op.x.nnz()) continue;
      Sum<T> sum = static_cast<Sum<T>>(op.alpha) * sums.v[j];
      if (op.bias.data != nullptr && first + j < stored) {
        // Read again, since keeping the columns would cost registers.
        const int64_t column = number_at(op.x.indices, first + j);
        if (in_range(column, op.x.features)) sum += widen(op.bias.as<T>()[column]);
      }
      op.out.as<T>()[first + j] = narrow<T>(sum);
    }
  }
}

template <class T, int kPack>
void launch_for(Pack<T, kPack> /*kind*/, const ValuesGradient& op, const ValuesGradientPlan& plan,
                Stream stream) {
  launch(dot_entries<T, kPack>, plan.blocks, 0, stream, op, plan);
}

}  // namespace

void values_gradient(const ValuesGradient& op, const Context& context) {
  const int64_t width = op.weight.width;
  const Packing packing = plan_packing(op.out.type, width, {op.upstream.data, op.weight.data});
  const ValuesGradientPlan plan = plan_values_gradient(op.x.nnz(), width, packing);
  with_pack(op.out.type, packing.pack,
            [&](auto kind) { launch_for(kind, op, plan, context.stream); });
}

}  // namespace sl::cuda
