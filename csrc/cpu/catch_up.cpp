#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"
#include "cpu/sample.h"
#include "cpu/tuner.h"

namespace sl::cpu {
namespace {

// A row times this factor, modulo 2^32, says which thread takes it. A factor that only scales gives
// each thread about the stretch of rows that it will step, which its cache then holds. But rows
// that are bunched, as in a vocabulary that has its common words first, must be scrambled.
uint32_t factor_for_sharing(const CatchUp& op, int threads) {
  if (threads == 1 || op.are_distinct || op.indices.data == nullptr) return kGoldenFraction;
  const int64_t rows = op.tensors.weight.rows;
  if (!are_even_parts_fair(op.indices, rows, threads)) return kGoldenFraction;
  return static_cast<uint32_t>(UINT32_MAX / ((rows >> kRowsTogetherShift) + 1));
}

}  // namespace

void catch_up(const CatchUp& op, const Context& context) {
  if (op.tensors.weight.bytes() == 0) return;
  const int threads =
      threads_for_call(lines_of_stepping(op.indices.size, op.tensors.weight), context.threads);
  const uint32_t factor = factor_for_sharing(op, threads);
  parallel_for(threads, threads, [&](int64_t part) {
    const FlushDenormals flush(true);
    kernels().catch_up(op, factor, static_cast<int>(part), threads);
  });
}

}  // namespace sl::cpu
