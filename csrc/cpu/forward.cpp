#include "cpu/forward.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/operations.h"

namespace sl::cpu {
namespace {

Range outputs_of_slice(const Matrix& out, int64_t slice, int64_t slices) {
  const int64_t in_a_line = kCacheLine / size_of(out.type);
  const Range lines = even_part(ceil_div(out.width, in_a_line), slice, slices);
  return {lines.begin * in_a_line, std::min(lines.end * in_a_line, out.width)};
}

}  // namespace

void run_forward(ForwardPlan plan, const Context& context) {
  if (plan.out.width == 0) return;
  plan.strategy = plan_forward(plan.x, plan.weight, plan.out, context);
  const int threads = plan.strategy.threads;
  const int64_t slices = plan.strategy.slices;
  const auto run = [&](int64_t part) {
    return kernels().forward(plan, rows_of_part(plan.x, part / slices, threads / slices),
                             outputs_of_slice(plan.out, part % slices, slices));
  };
  if (!parallel_all(threads, threads, run)) throw MalformedBatch();
}

void forward(const Forward& op, const Context& context) {
  const CheckedBatch x(op.x);
  run_forward({x.rows(), op.weight, op.bias, op.out, op.alpha, op.beta}, context);
}

}  // namespace sl::cpu
