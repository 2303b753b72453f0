#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

void catch_up(const CatchUp& op, const Context& context) {
  if (op.tensors.weight.bytes() == 0) return;
  const int threads = threads_for_rows(op.indices.size, op.tensors.weight, context.threads);
  parallel_for(threads, threads, [&](int64_t part) {
    const FlushDenormals flush(true);
    kernels().catch_up(op, static_cast<int>(part), threads);
  });
}

}  // namespace sl::cpu
