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

// Far enough ahead to keep memory busy, near enough for the lines to wait in the core's cache.
int64_t prefetch_distance(int64_t bytes_an_entry) {
  constexpr int64_t kBytesInFlight = 32 << 10;
  return std::clamp<int64_t>(kBytesInFlight / bytes_an_entry, 8, 256);
}

// How many columns a block needs to repay saving and restoring a row's sums, or 0 if no block
// that stays in the core's cache does, or its weights would be used too seldom.
int64_t block_columns(const Rows& x, const Matrix& weight) {
  constexpr int64_t kLeastUses = 4;
  constexpr int64_t kEntriesInABlock = 14;
  constexpr int64_t kLeastBytes = 32 << 10;
  if (x.nnz() < kLeastUses * x.features) return 0;
  const int64_t columns = ceil_div(x.count * x.features, x.nnz()) * kEntriesInABlock;
  if (columns > core_cache_bytes() / 4 / tile_bytes(weight)) return 0;
  return std::max(columns, kLeastBytes / tile_bytes(weight));
}

// Such an output would only push the weight out of the shared cache before its reader came.
bool is_worth_streaming(const ForwardPlan& plan) {
  const int64_t row_bytes = plan.out.row_bytes();
  return plan.x.count * row_bytes > 16 * core_cache_bytes() && row_bytes % kCacheLine == 0 &&
         reinterpret_cast<uintptr_t>(plan.out.data) % kCacheLine == 0;
}

// Threads mostly share out the rows. They share out the width where each can then keep its own
// weights in its cache, or where one row is much of the work.
int64_t slices_of_width(const ForwardPlan& plan, int threads) {
  constexpr int64_t kLeastSliceBytes = 4 * kCacheLine;
  const Rows& x = plan.x;
  const auto has_a_long_row = [&] {
    for (int64_t part = 0; part < threads; ++part) {
      const Range rows = rows_of_part(x, part, threads);
      if (x.offsets[rows.end] - x.offsets[rows.begin] > x.nnz() / threads * 3 / 2) return true;
    }
    return false;
  };
  if (threads == 1 || (plan.block_columns == 0 && !has_a_long_row())) return 1;
  int64_t slices = std::clamp<int64_t>(plan.out.row_bytes() / kLeastSliceBytes, 1, threads);
  while (threads % slices != 0) --slices;
  return slices;
}

Range outputs_of_slice(const Matrix& out, int64_t slice, int64_t slices) {
  const int64_t in_a_line = kCacheLine / size_of(out.type);
  const Range lines = even_part(ceil_div(out.width, in_a_line), slice, slices);
  return {lines.begin * in_a_line, std::min(lines.end * in_a_line, out.width)};
}

}  // namespace

void run_forward(ForwardPlan plan, int threads) {
  if (plan.out.width == 0) return;
  threads = threads_for(cost(plan.x) * ceil_div(plan.out.row_bytes(), kCacheLine), threads);
  if (plan.weight.bytes() > core_cache_bytes()) {
    plan.block_columns = block_columns(plan.x, plan.weight);
    plan.prefetch_distance = prefetch_distance(plan.weight.row_bytes());
  }
  plan.bypasses_cache = is_worth_streaming(plan);
  plan.sweeps = plan.block_columns == 0 && (plan.prefetch_distance > 0 || plan.bypasses_cache);
  plan.prefetches_output = plan.x.count * plan.out.row_bytes() > threads * core_cache_bytes();
  const int64_t slices = slices_of_width(plan, threads);
  const auto run = [&](int64_t part) {
    return kernels().forward(plan, rows_of_part(plan.x, part / slices, threads / slices),
                             outputs_of_slice(plan.out, part % slices, slices));
  };
  if (!parallel_all(threads, threads, run)) throw MalformedBatch();
}

void forward(const Forward& op, int threads) {
  const CheckedBatch x(op.x);
  run_forward({x.rows(), op.weight, op.bias, op.out, op.alpha, op.beta}, threads);
}

}  // namespace sl::cpu
