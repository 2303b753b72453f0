#include "cpu/column_ranges.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/sample.h"

namespace sl::cpu {

std::vector<int64_t> first_words(const Rows& x, int threads) {
  std::vector<int64_t> starts(threads + 1);
  starts.back() = ceil_div(x.features, 64);
  if (threads == 1 || x.nnz() == 0) return starts;
  if (are_even_parts_fair(x.indices, x.features, threads)) {
    for (int part = 1; part < threads; ++part)
      starts[part] = even_part(starts.back(), part, threads).begin;
    return starts;
  }
  std::array<int64_t, 128> sample;
  draw_sample(x.indices, sample);
  int64_t* last_cut = sample.data();
  for (int part = 1; part < threads; ++part) {
    int64_t* const cut = sample.data() + sample.size() * part / threads;
    std::nth_element(last_cut, cut, sample.data() + sample.size());
    starts[part] = std::clamp<int64_t>(*cut, 0, x.features) / 64;
    last_cut = cut;
  }
  return starts;
}

bool try_summing_in_ranges(const WeightGradient& op, const Rows& x, const AllocateRows& allocate,
                           int threads, const UseRange& use) {
  const std::vector<int64_t> words = first_words(x, threads);
  const bool sieves = can_be_sieved(x, op.upstream);
  const Scratch<Range> runs(sieves ? 0 : threads * x.count);
  const Scratch<uint64_t> marks(words.back());
  const Scratch<int32_t> marks_before(words.back());
  const auto range_of = [&](int64_t part) {
    return ColumnRange{.x = x,
                       .columns = {words[part] * 64, std::min(words[part + 1] * 64, x.features)},
                       .is_first = part == 0,
                       .is_last = part == threads - 1,
                       .runs = sieves ? nullptr : runs.data() + part * x.count,
                       .marks = marks.data() + words[part],
                       .marks_before = marks_before.data() + words[part]};
  };

  std::vector<int64_t> slots(threads + 1);
  std::vector<int64_t> marked(threads);
  parallel_for(threads, threads, [&](int64_t part) {
    const ColumnRange own = range_of(part);
    std::fill_n(own.marks, words[part + 1] - words[part], 0);
    marked[part] = sieves ? kernels().mark_sieved_range(own) : kernels().mark_range(own);
    slots[part + 1] = kernels().count_marks(own);
  });
  if (std::reduce(marked.begin(), marked.end()) != x.nnz()) return false;
  std::partial_sum(slots.begin(), slots.end(), slots.begin());

  const RowSparse out = allocate(slots.back());
  const int64_t sum_bytes = sieves ? 0 : kRangeSumBytes;
  const Scratch<std::byte> sums(slots.back() * sum_bytes);
  const bool is_done = parallel_all(threads, threads, [&](int64_t part) {
    const ColumnRange range = range_of(part);
    const Range own{slots[part], slots[part + 1]};
    const RangeSums plan{op.upstream, op.alpha, out, own, sums.data() + own.begin * sum_bytes};
    const auto sum = sieves ? kernels().sum_sieved_range : kernels().sum_range;
    if (sum(range, plan) != marked[part]) return false;
    if (use) use(range.columns, own);
    return true;
  });
  if (!is_done) throw MalformedBatch();
  return true;
}

}  // namespace sl::cpu
