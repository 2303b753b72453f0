#include "cpu/forward.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"

namespace sl::cpu {
namespace {

// About how much of a weight row one tile holds.
int64_t tile_bytes(const Matrix& weight) {
  return std::clamp(weight.row_bytes(), kCacheLine, 8 * kCacheLine);
}

// Far enough ahead to keep memory busy, near enough for the lines to wait in the L1 cache.
int64_t prefetch_distance(int64_t bytes_an_entry) {
  constexpr int64_t kBytesInFlight = 12288;
  return std::clamp<int64_t>(kBytesInFlight / bytes_an_entry, 8, 64);
}

// Decides how to read a weight that overflows the core's cache.
void plan_for_memory(ForwardPlan& plan) {
  constexpr int64_t kLeastUsesToShare = 4;
  constexpr int64_t kLeastEntriesInABlock = 16;  // to repay saving and restoring a row's sums
  const Rows& x = plan.x;
  const int64_t block = core_cache_bytes() / 4 / tile_bytes(plan.weight);
  if (x.nnz() < kLeastUsesToShare * x.features) {
    // Most weights are read once, from memory.
    plan.long_runs = true;
    plan.prefetch_distance = prefetch_distance(plan.weight.row_bytes());
  } else if (x.nnz() < kLeastEntriesInABlock * x.count * ceil_div(x.features, block)) {
    // A pass for each tile lets its part of the weight stay in the shared cache.
    plan.prefetch_distance = prefetch_distance(tile_bytes(plan.weight));
  } else {
    plan.block_columns = block;
  }
}

}  // namespace

void run_forward(ForwardPlan plan, int threads) {
  if (plan.out.width == 0) return;
  threads = threads_for(cost(plan.x) * ceil_div(plan.out.row_bytes(), kCacheLine), threads);
  if (plan.weight.bytes() > core_cache_bytes()) plan_for_memory(plan);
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
