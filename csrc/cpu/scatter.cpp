// A thread owns a range of columns, which in a sorted row is one run of entries. It takes its
// range whole, or a block at a time.
#include "cpu/scatter.h"

#include <algorithm>
#include <atomic>

#include "cpu/base/parallel.h"
#include "cpu/column_ranges.h"
#include "cpu/kernels/table.h"

namespace sl::cpu {

bool do_columns_ascend(const Rows& x, int threads) {
  return parallel_all(threads, threads, [&](int64_t part) {
    return kernels().do_columns_ascend(x, rows_of_part(x, part, threads));
  });
}

void scatter(const Rows& x, const Matrix& upstream, const Matrix& out, const Strategy& strategy,
             const Context& context) {
  const int all_threads = threads_of(strategy, context);
  const bool wants_runs = all_threads > 1 || strategy.method == Method::kBlocks;
  const bool has_runs = wants_runs && do_columns_ascend(x, all_threads);
  const bool takes_blocks = has_runs && strategy.method == Method::kBlocks;
  const int threads = has_runs ? all_threads : 1;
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
    const ScatterPlan plan{x, upstream, out, cursors.data() + part * stride, distance};
    const int64_t end = std::min(words[part + 1] * 64, x.features);
    kernels().find_runs(x, words[part] * 64, plan.next);
    int64_t own = 0;
    for (int64_t first = words[part] * 64; first < end; first += block) {
      const Range columns{first, std::min(first + block, end)};
      if (!zeroes_first) kernels().zero_rows(out, columns, false);
      own += kernels().scatter(plan, columns);
    }
    added += own;
  });
  if (added != x.nnz()) throw MalformedBatch();
}

}  // namespace sl::cpu
