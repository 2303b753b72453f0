#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

void values_gradient(const ValuesGradient& op, const Context& context) {
  const CheckedBatch x(op.x);
  const int64_t nnz = op.x.nnz();
  if (nnz == 0) return;
  const ValuesGradientPlan plan{x.rows(), op.upstream, op.weight, op.bias, op.out, op.alpha};
  const int threads =
      threads_for(nnz * ceil_div(op.weight.row_bytes(), kCacheLine), context.threads);
  const auto run = [&](int64_t part) {
    return kernels().values_gradient(plan, even_part(nnz, part, threads));
  };
  if (!parallel_all(threads, threads, run)) throw MalformedBatch();
}

}  // namespace sl::cpu
