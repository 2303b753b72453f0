#include "cpu/update.h"

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"
#include "cpu/tuner.h"

namespace sl::cpu {

bool is_ascending(const Array& row_ids, int64_t rows) {
  const auto* begin = row_ids.as<int64_t>();
  int faults = 0;
  for (int64_t k = 1; k < row_ids.size; ++k) faults |= static_cast<int>(begin[k] <= begin[k - 1]);
  return row_ids.size == 0 || (faults == 0 && begin[0] >= 0 && begin[row_ids.size - 1] < rows);
}

int64_t count_columns(const Array& indices, int64_t features, int64_t most) {
  const Scratch<uint64_t> marks(ceil_div(features, 64));
  std::fill_n(marks.data(), ceil_div(features, 64), 0);
  return with_index_type(indices.type, [&]<class Index>(Index) {
    int64_t count = 0;
    for (int64_t k = 0; k < indices.size && count < most; ++k) {
      const int64_t column = read_once(indices.as<Index>()[k]);
      if (!in_range(column, features)) continue;
      uint64_t& word = marks[column >> 6];
      count += static_cast<int64_t>(~word >> (column & 63) & 1);
      word |= uint64_t{1} << (column & 63);
    }
    return count;
  });
}

void update_part(UpdatePlan op, Range part, Range positions) {
  // Only these rules' moments decay. A second moment may be flushed only if eps dwarfs its root.
  constexpr double kLeastEps = 2e-17;
  const bool flushes =
      op.rule.is<Sgd>() || (op.rule.is<Adam>() && op.rule.as<Adam, double>().eps > kLeastEps);
  const FlushDenormals flush(flushes);
  op.flush = &flush;
  if (part.size() > 0) kernels().update(op, part);
  const auto* row_ids = op.gradient.row_ids.as<int64_t>();
  if (op.stamps == nullptr || row_ids == nullptr) return;
  for (int64_t k = positions.begin; k < positions.end; ++k) {
    if (const int64_t row = read_once(row_ids[k]); in_range(row, op.tensors.weight.rows))
      op.stamps[row] = op.mark;
  }
}

void update(const Update& op, const Context& context) {
  const Matrix& weight = op.tensors.weight;
  if (weight.bytes() == 0) return;
  if (op.has_factors()) return update_from_factors(op, context);
  const int64_t touched = op.gradient.row_ids.size;
  const int64_t rows = op.every_row ? weight.rows : touched;
  const int threads = threads_for_call(lines_of_stepping(rows, weight), context.threads);
  parallel_for(threads, threads, [&](int64_t part) {
    update_part({op}, even_part(rows, part, threads), even_part(touched, part, threads));
  });
}

}  // namespace sl::cpu
