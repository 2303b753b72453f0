#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

void values_gradient(const ValuesGradient& op, const Context& context) {
  const CheckedBatch x(op.x);
  const int64_t nnz = op.x.nnz();
  if (nnz == 0) return;
  const Plan plan = plan_values_gradient(x.rows(), op.weight, context);
  run_measured(plan, [&](const Strategy& strategy) {
    const int threads = threads_of(strategy, context);
    const int64_t parts = parts_for(plan.work, threads);
    const int64_t distance = prefetch_distance(strategy, op.weight.row_bytes());
    const auto run = [&](int64_t part) {
      return kernels().values_gradient(
          {x.rows(), op.upstream, op.weight, op.bias, op.out, op.alpha, distance},
          even_part(nnz, part, parts));
    };
    if (!parallel_all(parts, threads, run)) throw MalformedBatch();
  });
}

}  // namespace sl::cpu
