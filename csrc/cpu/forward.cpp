#include "cpu/forward.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/operations.h"

namespace sl::cpu {
namespace {

bool has_whole_lines(const Matrix& out) {
  return out.row_bytes() % kCacheLine == 0 &&
         reinterpret_cast<uintptr_t>(out.data) % kCacheLine == 0;
}

Range outputs_of_slice(const Matrix& out, int64_t slice, int64_t slices) {
  const int64_t in_a_line = kCacheLine / size_of(out.type);
  const Range lines = even_part(ceil_div(out.width, in_a_line), slice, slices);
  return {lines.begin * in_a_line, std::min(lines.end * in_a_line, out.width)};
}

}  // namespace

void run_forward(ForwardPlan plan, const Strategy& strategy, const Context& context) {
  const int64_t row_bytes = plan.out.row_bytes();
  const int threads = threads_of(strategy, context);
  const int64_t slices = slices_of_width(plan.x, plan.out, strategy.method, threads);
  const int64_t slice_bytes = row_bytes / slices;
  plan.method = strategy.method;
  plan.prefetch_distance = prefetch_distance(strategy, slice_bytes);
  plan.prefetches_near = prefetches_near(strategy);
  plan.block_columns =
      columns_in_a_block(strategy, std::min(slice_bytes, 16 * kCacheLine), context);
  plan.streams = strategy.streams && has_whole_lines(plan.out);
  int64_t stretches = threads / slices;  // the more rows share a block, the more it saves
  if (strategy.method != Method::kBlocks)
    stretches = parts_for(cost(plan.x) * ceil_div(row_bytes, kCacheLine), threads) / slices;
  const int64_t parts = stretches * slices;
  const auto run = [&](int64_t part) {
    return kernels().forward(plan, rows_of_part(plan.x, part / slices, stretches),
                             outputs_of_slice(plan.out, part % slices, slices));
  };
  if (!parallel_all(parts, threads, run)) throw MalformedBatch();
}

void forward(const Forward& op, const Context& context) {
  const CheckedBatch x(op.x);
  if (op.out.width == 0) return;
  run_measured(plan_forward(x.rows(), op.weight, op.out, context), [&](const Strategy& strategy) {
    run_forward({x.rows(), op.weight, op.bias, op.out, op.alpha, op.beta}, strategy, context);
  });
}

}  // namespace sl::cpu
