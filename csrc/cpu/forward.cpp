#include "cpu/forward.h"

#include <deque>

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/operations.h"
#include "cpu/relay.h"

namespace sl::cpu {
namespace {

bool has_whole_lines(const Matrix& out) {
  return out.row_bytes() % kCacheLine == 0 &&
         reinterpret_cast<uintptr_t>(out.data) % kCacheLine == 0;
}

bool by_rows(ForwardPlan& plan, const Strategy& strategy, const Context& context) {
  const int threads = threads_of(strategy, context);
  const int64_t row_bytes = plan.out.row_bytes();
  const int64_t slices = slices_of_width(plan.x, plan.out, strategy.method, threads);
  const int64_t tiles = ceil_div(row_bytes, slices * widest_tile_bytes(plan.out.type, context));
  const int64_t fetched_bytes = plan.weight.row_bytes() / (slices * tiles);
  plan.prefetch_distance = prefetch_distance(strategy, fetched_bytes);
  plan.second_distance = second_distance(strategy, fetched_bytes);
  // The slices follow one another. Their number divides the threads, so no stretch is in two.
  const int64_t each = cost(plan.x);
  const int64_t lines = each * ceil_div(row_bytes, kCacheLine);
  return parallel_stretches(slices * each, lines, threads, [&](Range stretch) {
    const int64_t slice = stretch.begin / each;
    const Range share{stretch.begin - slice * each, stretch.end - slice * each};
    return kernels().forward(plan, rows_of_share(plan.x, share),
                             slice_of({0, plan.out.width}, plan.out.type, slice, slices));
  });
}

// The more rows share a block, the more it saves, so each relay has a whole share of them.
bool by_blocks(const ForwardPlan& plan, const Strategy& strategy, const Context& context) {
  const int threads = threads_of(strategy, context);
  const int runners = strategy.method == Method::kRelay && threads > 1 ? 2 : 1;
  const int count = threads / runners;
  const int64_t slices = slices_of_width(plan.x, plan.out, strategy.method, count);
  std::deque<Relay> relays;
  for (int64_t i = 0; i < count; ++i) {
    relays.emplace_back(plan, rows_of_part(plan.x, i / slices, count / slices),
                        slice_of({0, plan.out.width}, plan.out.type, i % slices, slices), strategy,
                        runners, context);
  }
  return parallel_all(int64_t{count} * runners, count * runners, [&](int64_t runner) {
    return relays[runner / runners].run(static_cast<int>(runner));
  });
}

}  // namespace

void run_forward(ForwardPlan plan, const Strategy& strategy, const Context& context) {
  plan.method = strategy.method;
  plan.streams = strategy.streams && has_whole_lines(plan.out);
  const bool is_done = takes_blocks(strategy.method) ? by_blocks(plan, strategy, context)
                                                     : by_rows(plan, strategy, context);
  if (!is_done) throw MalformedBatch();
}

void forward(const Forward& op, const Context& context) {
  const CheckedBatch x(op.x);
  if (op.out.width == 0) return;
  run_measured(plan_forward(x.rows(), op.weight, op.out, context), [&](const Strategy& strategy) {
    run_forward({x.rows(), op.weight, op.bias, op.out, op.alpha, op.beta}, strategy, context);
  });
}

}  // namespace sl::cpu
