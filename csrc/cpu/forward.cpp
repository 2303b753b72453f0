#include "cpu/forward.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"

namespace sl::cpu {
namespace {

// About how much of a weight row one pass of the kernel reads.
int64_t tile_bytes(const Matrix& weight) {
  return std::clamp(weight.row_bytes(), kCacheLine, 8 * kCacheLine);
}

// Far enough ahead to keep memory busy, near enough for the lines to wait in the L1 cache.
int64_t prefetch_distance(const Matrix& weight) {
  constexpr int64_t kBytesInFlight = 10240;
  if (weight.bytes() <= core_cache_bytes()) return 0;
  return std::min<int64_t>(kBytesInFlight / tile_bytes(weight), 64);
}

// Blocking pays when the weight overflows the core's cache, rows are dense enough to share its
// lines, and each has enough entries in a block to repay saving and restoring its sums.
int64_t block_columns(const Rows& x, const Matrix& weight) {
  constexpr int64_t kLeastUsesOfAColumn = 4;
  constexpr int64_t kLeastEntriesInABlock = 16;
  const int64_t columns = core_cache_bytes() / 4 / tile_bytes(weight);
  const bool pays = weight.bytes() > core_cache_bytes() &&
                    x.nnz() >= kLeastUsesOfAColumn * x.features &&
                    x.nnz() >= kLeastEntriesInABlock * x.count * ceil_div(x.features, columns);
  return pays ? columns : 0;
}

}  // namespace

void run_forward(ForwardPlan plan, int threads) {
  if (plan.out.width == 0) return;
  threads = threads_for(cost(plan.x) * ceil_div(plan.out.row_bytes(), kCacheLine), threads);
  plan.block_columns = block_columns(plan.x, plan.weight);
  if (plan.block_columns == 0) plan.prefetch_distance = prefetch_distance(plan.weight);
  const auto run = [&](int64_t part) {
    return kernels().forward(plan, rows_of_part(plan.x, part, threads));
  };
  if (!parallel_all(threads, threads, run)) throw MalformedBatch();
}

void forward(const Forward& op, int threads) {
  const CheckedBatch x(op.x);
  run_forward({x.rows(), op.weight, op.bias, op.out, op.alpha, op.beta}, threads);
}

}  // namespace sl::cpu
