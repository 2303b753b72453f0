#include "cpu/forward.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"

namespace sl::cpu {
namespace {

// Blocking pays when the weight overflows the core's cache, rows are dense enough to share its
// lines, and each has enough entries in a block to repay saving and restoring its sums.
int64_t block_columns(const Rows& x, const Matrix& weight) {
  constexpr int64_t kMaxTileBytes = 512;
  constexpr int64_t kLeastUsesOfAColumn = 4;
  constexpr int64_t kLeastEntriesInABlock = 16;
  const int64_t tile_bytes = std::clamp(weight.row_bytes(), kCacheLine, kMaxTileBytes);
  const int64_t columns = core_cache_bytes() / 4 / tile_bytes;
  const bool pays = weight.bytes() > core_cache_bytes() &&
                    x.nnz() >= kLeastUsesOfAColumn * x.features &&
                    x.nnz() >= kLeastEntriesInABlock * x.count * ceil_div(x.features, columns);
  return pays ? columns : 0;
}

}  // namespace

void run_forward(ForwardPlan plan, int threads) {
  constexpr int64_t kPartsPerThread = 4;
  if (plan.out.width == 0) return;
  threads = threads_for(cost(plan.x) * ceil_div(plan.out.row_bytes(), kCacheLine), threads);
  plan.block_columns = block_columns(plan.x, plan.weight);
  plan.prefetch = plan.weight.bytes() > core_cache_bytes() && plan.block_columns == 0;
  // Several parts a thread even out the load, but each part reads every block again.
  const int64_t parts = threads * (threads == 1 || plan.block_columns > 0 ? 1 : kPartsPerThread);
  const auto run = [&](int64_t part) {
    return kernels().forward(plan, rows_of_part(plan.x, part, parts));
  };
  if (!parallel_all(parts, threads, run)) throw MalformedBatch();
}

void forward(const Forward& op, int threads) {
  const CheckedBatch x(op.x);
  run_forward({x.rows(), op.weight, op.bias, op.out, op.alpha, op.beta}, threads);
}

}  // namespace sl::cpu
