#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

void values_gradient(const ValuesGradient& op, const Context& context) {
  const CheckedBatch x(op.x);
  const int64_t nnz = op.x.nnz();
  if (nnz == 0) return;
  const Plan plan = plan_values_gradient(x.rows(), op.weight, context);
  const bool is_narrow = op.weight.width * size_of(sum_type(op.weight.type)) < kLeastLongDotBytes;
  const auto kernel = (is_narrow ? kernels_with_short_vectors() : kernels()).values_gradient;
  run_measured(plan, [&](const Strategy& strategy) {
    const int64_t distance = prefetch_distance(strategy, op.weight.row_bytes());
    const auto run = [&](Range entries) {
      return kernel({x.rows(), op.upstream, op.weight, op.bias, op.out, op.alpha, distance},
                    entries);
    };
    if (!parallel_stretches(nnz, plan.work, threads_of(strategy, context), run))
      throw MalformedBatch();
  });
}

}  // namespace sl::cpu
