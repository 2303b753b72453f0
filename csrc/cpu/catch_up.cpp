#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

void catch_up(const CatchUp& op, const Context& context) {
  if (op.tensors.weight.bytes() == 0) return;
  // Many of a batch's rows are repeats, and threads would fight over those.
  const int64_t rows = op.are_distinct ? op.indices.size : op.indices.size / 4;
  const int threads = threads_for_rows(rows, op.tensors.weight, context.threads);
  parallel_for(threads, threads, [&](int64_t part) {
    const FlushDenormals flush(true);
    kernels().catch_up(op, even_part(op.indices.size, part, threads));
  });
}

}  // namespace sl::cpu
