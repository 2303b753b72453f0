// A thread owns a range of columns, which in a sorted row is one run of entries. It takes its
// range whole, or a block at a time.
#include "cpu/scatter.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "cpu/base/parallel.h"
#include "cpu/column_ranges.h"
#include "cpu/kernels/table.h"

namespace sl::cpu {

bool do_columns_ascend(const Rows& x, int threads) {
  return parallel_all(threads, threads, [&](int64_t part) {
    return kernels().do_columns_ascend(x, rows_of_part(x, part, threads));
  });
}

namespace {

// Returns whether every entry was added. Runs share no entry, so they were then added in order.
bool try_scatter(const Rows& x, const Matrix& upstream, const Matrix& out, const Strategy& strategy,
                 bool has_runs, const Context& context) {
  const int all_threads = threads_of(strategy, context);
  const bool takes_blocks = has_runs && strategy.method == Method::kBlocks;
  const bool sieves = strategy.method == Method::kSieves;
  const int threads = has_runs || sieves ? all_threads : 1;
  // Otherwise a thread zeroes its own rows, which then wait for it in its cache.
  const bool zeroes_first = strategy.streams && !takes_blocks;
  if (zeroes_first) {
    parallel_for(all_threads, all_threads, [&](int64_t part) {
      kernels().zero_rows(out, even_part(x.features, part, all_threads), true);
    });
  }

  const std::vector<int64_t> words = first_words(x, threads);
  const int64_t stride = x.count + kCacheLine;  // keeps two threads off one line
  const Scratch<int32_t> cursors(threads * stride);
  const int64_t block =
      takes_blocks ? columns_in_a_block(strategy, out.row_bytes(), context) : x.features;
  const int64_t distance = takes_blocks ? 0 : prefetch_distance(strategy, out.row_bytes());
  std::atomic<int64_t> added{0};
  parallel_for(threads, threads, [&](int64_t part) {
    ScatterPlan plan{x, upstream, out, cursors.data() + part * stride, distance};
    const int64_t end = std::min(words[part + 1] * 64, x.features);
    if (!sieves) kernels().find_runs(x, words[part] * 64, plan.next);
    int64_t own = 0;
    for (int64_t first = words[part] * 64; first < end; first += block) {
      const Range columns{first, std::min(first + block, end)};
      if (!zeroes_first) kernels().zero_rows(out, columns, false);
      plan.out.data = static_cast<std::byte*>(out.data) + first * out.row_bytes();
      own += (sieves ? kernels().sieve : kernels().scatter)(plan, columns);
    }
    added += own;
  });
  return added == x.nnz();
}

}  // namespace

// The rows of a batch are nearly always all sorted or all unsorted, so only the first are examined.
void scatter(const Rows& x, const Matrix& upstream, const Matrix& out, const Strategy& strategy,
             const Context& context) {
  constexpr int64_t kExaminedEntries = 1024;
  const Range first_rows{0, std::min(row_of_entry(x, kExaminedEntries) + 1, x.count)};
  const bool wants_runs = strategy.method == Method::kRows ? threads_of(strategy, context) > 1
                                                           : strategy.method == Method::kBlocks;
  if (wants_runs && kernels().do_columns_ascend(x, first_rows) &&
      try_scatter(x, upstream, out, strategy, true, context))
    return;
  if (!try_scatter(x, upstream, out, strategy, false, context)) throw MalformedBatch();
}

// Each column is replaced by its rank, which keeps a sorted row sorted.
void scatter_touched(const Rows& x, const Matrix& upstream, const AllocateRows& allocate,
                     const Strategy& strategy, const Context& context) {
  const Scratch<int32_t> indices(x.nnz());
  const Scratch<int32_t> ranks(x.features);
  std::fill_n(ranks.data(), x.features, 0);
  with_index_type(x.indices.type, [&]<class Index>(Index) {
    for (int64_t k = 0; k < x.nnz(); ++k) {
      const int64_t column = read_once(x.indices.as<Index>()[k]);
      if (!in_range(column, x.features)) throw MalformedBatch();
      indices[k] = static_cast<int32_t>(column);
      ranks[column] = 1;
    }
  });
  const RowSparse out = allocate(std::count(ranks.data(), ranks.data() + x.features, 1));
  int32_t distinct = 0;
  for (int64_t column = 0; column < x.features; ++column) {
    if (std::exchange(ranks[column], distinct) != 0) out.row_ids.as<int64_t>()[distinct++] = column;
  }
  if (out.values.bytes() == 0) return;
  for (int64_t k = 0; k < x.nnz(); ++k) indices[k] = ranks[indices[k]];
  const Rows ranked{
      x.offsets, x.count, {indices.data(), Type::kInt32, x.nnz()}, x.values, distinct};
  scatter(ranked, upstream, out.values, strategy, context);
}

}  // namespace sl::cpu
