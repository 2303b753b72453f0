// A counting sort. Each part of the rows counts its entries by column, the counts become that
// part's place within each column, and each part then moves its own entries there.
#include "cpu/transpose.h"

#include <algorithm>
#include <utility>

#include "cpu/parallel.h"

namespace sl::cpu {
namespace {

template <class T>
void place_entries(const Rows& x, Range rows, int32_t* next, int32_t* out_rows, T* out_values) {
  const auto* columns = x.indices.as<int32_t>();
  const auto* values = x.values.as<T>();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t k = x.offsets[row], end = x.offsets[row + 1]; k < end; ++k) {
      const int32_t place = next[columns[k]]++;
      out_rows[place] = static_cast<int32_t>(row);
      out_values[place] = values[k];
    }
  }
}

}  // namespace

Transposed::Transposed(const Rows& x, int threads)
    : offsets_(x.features + 1),
      indices_(x.nnz()),
      values_(x.nnz() * size_of(x.values.type)),
      rows_{offsets_.data(),
            x.features,
            {indices_.data(), Type::kInt32, x.nnz()},
            {values_.data(), x.values.type, x.nnz()},
            x.count} {
  // A part needs a counter for every column, so few entries a column allow only few parts.
  threads = threads_for(x.nnz(), threads);
  const int64_t parts = std::clamp<int64_t>(x.nnz() / (x.features + 1), 1, threads);
  const Scratch<int32_t> counters(parts * x.features);

  parallel_for(parts, threads, [&](int64_t part) {
    int32_t* counts = counters.data() + part * x.features;
    std::fill_n(counts, x.features, 0);
    const Range rows = rows_of_part(x, part, parts);
    const auto* columns = x.indices.as<int32_t>();
    for (int64_t k = x.offsets[rows.begin], end = x.offsets[rows.end]; k < end; ++k) {
      ++counts[columns[k]];
    }
  });

  int32_t total = 0;
  for (int64_t column = 0; column < x.features; ++column) {
    offsets_[column] = total;
    for (int64_t part = 0; part < parts; ++part) {
      const int32_t count = std::exchange(counters[part * x.features + column], total);
      total += count;
    }
  }
  offsets_[x.features] = total;

  parallel_for(parts, threads, [&](int64_t part) {
    with_real_type(x.values.type, [&]<class T>(T) {
      place_entries(x, rows_of_part(x, part, parts), counters.data() + part * x.features,
                    indices_.data(), rows_.values.as<T>());
    });
  });
}

}  // namespace sl::cpu
