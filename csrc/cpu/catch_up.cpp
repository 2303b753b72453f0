#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

void catch_up(const CatchUp& op, const Context& context) {
  if (op.tensors.weight.bytes() == 0) return;
  const int threads = threads_for_rows(op.indices.size, op.tensors.weight, context.threads);
  CatchUp own = op;
  own.are_distinct |= threads == 1;  // then no other thread wants a row, even if it is repeated
  parallel_for(threads, threads, [&](int64_t part) {
    const FlushDenormals flush(true);
    kernels().catch_up(own, even_part(op.indices.size, part, threads));
  });
}

}  // namespace sl::cpu
