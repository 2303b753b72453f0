#include "core/arithmetic.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"

namespace sl::cpu {
namespace {

// A row is read and written in the weight and in up to three moments.
int threads_for_rows(int64_t rows, const Matrix& weight, int threads) {
  constexpr int64_t kLinesPerLineOfWeight = 6;
  return threads_for(rows * ceil_div(weight.row_bytes(), kCacheLine) * kLinesPerLineOfWeight,
                     threads);
}

}  // namespace

bool is_ascending(const Array& columns, int64_t rows) {
  const auto* begin = columns.as<int64_t>();
  int faults = 0;
  for (int64_t k = 1; k < columns.size; ++k) faults |= static_cast<int>(begin[k] <= begin[k - 1]);
  return columns.size == 0 || (faults == 0 && begin[0] >= 0 && begin[columns.size - 1] < rows);
}

void update(const Update& op, int threads) {
  const Matrix& weight = op.trained.weight;
  if (weight.bytes() == 0) return;
  const int64_t rows = op.every_row ? weight.rows : op.gradient.columns.size;
  threads = threads_for_rows(rows, weight, threads);
  parallel_for(threads, threads, [&](int64_t part) {
    // With no eps, a second moment flushed to zero would be divided by.
    const FlushDenormals flush(op.trained.second == nullptr || op.rule.eps > 0);
    kernels().update(op, even_part(rows, part, threads));
  });
}

void catch_up(const CatchUp& op, int threads) {
  if (op.trained.weight.bytes() == 0) return;
  threads = threads_for_rows(op.indices.size, op.trained.weight, threads);
  parallel_for(threads, threads, [&](int64_t part) {
    const FlushDenormals flush(true);
    kernels().catch_up(op, even_part(op.indices.size, part, threads));
  });
}

}  // namespace sl::cpu
