#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

bool is_ascending(const Array& row_ids, int64_t rows) {
  const auto* begin = row_ids.as<int64_t>();
  int faults = 0;
  for (int64_t k = 1; k < row_ids.size; ++k) faults |= static_cast<int>(begin[k] <= begin[k - 1]);
  return row_ids.size == 0 || (faults == 0 && begin[0] >= 0 && begin[row_ids.size - 1] < rows);
}

void update(const Update& op, const Context& context) {
  const Matrix& weight = op.tensors.weight;
  if (weight.bytes() == 0) return;
  const int64_t rows = op.every_row ? weight.rows : op.gradient.row_ids.size;
  const int threads = threads_for_rows(rows, weight, context.threads);
  // Only these rules' moments decay. A second moment may be flushed only if eps dwarfs its root.
  constexpr double kLeastEps = 2e-17;
  const bool flushes =
      op.rule.is<Sgd>() || (op.rule.is<Adam>() && op.rule.as<Adam, double>().eps > kLeastEps);
  parallel_for(threads, threads, [&](int64_t part) {
    const FlushDenormals flush(flushes);
    kernels().update(op, even_part(rows, part, threads));
  });
}

}  // namespace sl::cpu
