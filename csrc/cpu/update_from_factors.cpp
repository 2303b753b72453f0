// A few rows of the gradient at a time are summed into the core's cache, and spent at once. The
// sums and the rule are the kernels that the other paths use, so the bits are theirs too.
#include <algorithm>
#include <optional>

#include "core/arithmetic.h"
#include "cpu/buckets.h"
#include "cpu/column_ranges.h"
#include "cpu/scatter.h"
#include "cpu/sum_in_parts.h"
#include "cpu/update.h"

namespace sl::cpu {
namespace {

Update with_rows(Update op, int64_t* row_ids, int64_t count, void* values) {
  op.gradient = {{row_ids, Type::kInt64, count}, op.tensors.weight};
  op.gradient.values.data = values;
  return op;
}

// Calls body(columns, thread), which returns how many entries it took, for each block of columns.
// If given, a thread's `cursors` are where the block begins in each row, and `body` moves them on.
template <class Body>
void for_each_block(const Rows& x, int64_t block, int threads, const PerThread<int32_t>* cursors,
                    const Body& body) {
  // Each part searches every row, so there are only enough to even out the work.
  const int64_t parts = threads * std::clamp<int64_t>(x.features / (4 * block * threads), 1, 4);
  std::atomic<int64_t> taken{0};
  share_out(parts, threads, [&](int64_t part, int64_t thread) {
    const Range own = even_part(x.features, part, parts);
    if (cursors != nullptr) kernels().find_runs(x, own.begin, (*cursors)[thread]);
    int64_t entries = 0;
    for (int64_t first = own.begin; first < own.end; first += block)
      entries += body(Range{first, std::min(first + block, own.end)}, thread);
    taken += entries;
  });
  if (taken != x.nnz()) throw MalformedBatch();
}

Sign sign_for(const Update& op, const Rows& x, const Context& context) {
  if (op.every_row) return Sign::kNone;
  const bool needs_a_list = op.stamps != nullptr || op.rule.is_rowwise();
  return !needs_a_list && are_blanks_cheaper(x, op.upstream, context) ? Sign::kBlanks
                                                                      : Sign::kMarks;
}

// `sums` has a row for each of the columns. `row_ids` is room for the marked, and eight more.
void step_block(const Update& op, Sign sign, Range columns, void* sums, const uint64_t* marks,
                int64_t marked, int64_t* row_ids) {
  UpdatePlan step{with_rows(op, nullptr, op.tensors.weight.rows, sums), columns.begin};
  step.has_blanks = sign == Sign::kBlanks;
  if (sign != Sign::kMarks) return update_part(step, columns, {});
  kernels().list_marks(marks, columns, row_ids);
  step.gradient.row_ids = {row_ids, Type::kInt64, marked};
  update_part(step, {0, marked}, {0, marked});
}

void by_parts(const Update& op, const Rows& x, int threads, const Context& context) {
  const Matrix& weight = op.tensors.weight;
  const Sign sign = sign_for(op, x, context);
  const PartSums parts(x, op.upstream, sign, threads);
  const int64_t rows_in_a_line = kCacheLine / weight.row_bytes();
  const int steppers = threads_for(lines_of_stepping(x.features / rows_in_a_line, weight), threads);
  const int64_t words = ceil_div(x.features, 64);
  const int64_t marked_words = sign == Sign::kMarks ? ceil_div(words, steppers) : 0;
  const Scratch<std::byte> sums(weight.bytes());
  const PerThread<uint64_t> marks(steppers, marked_words);
  const PerThread<int64_t> row_ids(steppers, 64 * marked_words + 8);
  parallel_for(steppers, steppers, [&](int64_t thread) {
    const Range own = even_part(words, thread, steppers);
    const Range columns{64 * own.begin, std::min(64 * own.end, x.features)};
    if (own.size() == 0) return;
    const int64_t marked = parts.add_up(columns, sums.data(), marks[thread]);
    step_block(op, sign, columns, sums.data() + columns.begin * weight.row_bytes(), marks[thread],
               marked, row_ids[thread]);
  });
}

// For a batch that touches many of the rows. It is scattered into one block of them at a time. With
// short rows, finding each block's entries is most of the work, so a thread may take only one.
bool try_by_blocks(const Update& op, const Rows& x, const Strategy& strategy,
                   const Context& context) {
  const Matrix& weight = op.tensors.weight;
  const int threads = threads_of(strategy, context);
  const int64_t block =
      strategy.method != Method::kBlocks
          ? ceil_div(x.features, threads)
          : std::min(columns_in_a_block(strategy, weight.row_bytes(), context), x.features);
  const bool sieves = strategy.method == Method::kSieves;
  const auto add = sieves ? kernels().sieve : kernels().scatter;
  if (!sieves && (threads > 1 || block < x.features) && !do_columns_ascend(x, threads))
    return false;
  const PerThread<std::byte> all_sums(threads, block * weight.row_bytes());
  const PerThread<int32_t> cursors(threads, x.count);
  const Sign sign = sign_for(op, x, context);
  const int64_t words = sign == Sign::kMarks ? ceil_div(block, 64) : 0;
  const PerThread<uint8_t> all_marks(threads, 64 * words);
  const PerThread<uint64_t> bits(threads, words);
  const PerThread<int64_t> row_ids(threads, 64 * words + 8);
  const auto take_block = [&](Range columns, int64_t thread) {
    const Matrix sums{all_sums[thread], weight.type, block, weight.width};
    uint8_t* const marks = all_marks[thread];
    const ScatterPlan plan{x, op.upstream, sums, cursors[thread], 0, sign, marks};
    kernels().start_sums(plan, columns.size());
    const int64_t added = add(plan, columns);
    const int64_t marked =
        kernels().pack_marks(marks, std::min(words, ceil_div(columns.size(), 64)), bits[thread]);
    step_block(op, sign, columns, sums.data, bits[thread], marked, row_ids[thread]);
    return added;
  };
  for_each_block(x, block, threads, sieves ? nullptr : &cursors, take_block);
  return true;
}

// For wide rows, which are better summed in registers than scattered.
bool try_by_columns(const Update& op, const Rows& x, const Strategy& strategy, int threads) {
  constexpr int64_t kUsualEntries = 1 << 16;
  if (!do_columns_ascend(x, threads)) return false;
  const int64_t block = columns_in_a_transpose(strategy, x, threads);
  const int64_t value_bytes = size_of(x.values.type);
  const PerThread<int32_t> cursors(threads, x.count);
  const PerThread<int32_t> ends(threads, x.count);
  const PerThread<int32_t> places(threads, block);
  const PerThread<int32_t> offsets(threads, block + 1);
  const PerThread<int64_t> row_ids(threads, block);
  const PerThread<std::byte> sums(threads, op.upstream.row_bytes());
  RoomForJobs<int32_t> rows(threads, kUsualEntries, x.nnz());
  RoomForJobs<std::byte> values(threads, kUsualEntries * value_bytes, x.nnz() * value_bytes);
  for_each_block(x, block, threads, &cursors, [&](Range columns, int64_t thread) -> int64_t {
    const int64_t changed = x.nnz() + 1;  // spoils the total
    const BlockOfRuns runs{x, columns, cursors[thread], ends[thread], places[thread]};
    const int64_t entries = kernels().count_runs(runs);
    const Transpose out{row_ids[thread], offsets[thread], rows.take(thread, entries),
                        values.take(thread, entries * value_bytes)};
    if (out.rows == nullptr || out.values == nullptr) return changed;
    const Range positions{0, kernels().transpose_runs(runs, out)};
    if (positions.end < 0) return changed;
    const UpdatePlan step{with_rows(op, out.row_ids, positions.end, sums[thread]), -1, &out};
    update_part(step, op.every_row ? columns : positions, positions);
    return entries;
  });
  return true;
}

// Narrow rows are few bytes in all, so they are summed first.
bool try_by_ranges(const Update& op, const Rows& x, int threads) {
  std::optional<Scratch<int64_t>> row_ids;
  std::optional<Scratch<std::byte>> values;
  const int64_t row_bytes = op.upstream.row_bytes();
  const auto allocate = [&](int64_t count) {
    void* sums = values.emplace(count * row_bytes).data();
    return with_rows(op, row_ids.emplace(count).data(), count, sums).gradient;
  };
  const auto step = [&](Range columns, Range own) {
    const Range positions{0, own.size()};
    void* sums = values->data() + own.begin * row_bytes;
    update_part({with_rows(op, row_ids->data() + own.begin, own.size(), sums)},
                op.every_row ? columns : positions, positions);
  };
  return try_summing_in_ranges({op.x, op.upstream, 1}, x, allocate, threads, step);
}

void by_hash(const Update& op, const Rows& x, int threads) {
  const std::vector<int64_t> words = first_words(x, threads);
  const int64_t room = x.nnz() + HashedSums::kSpareEntries;
  const PerThread<int64_t> row_ids(threads, room);
  const PerThread<float> reals(threads, room * (1 + op.upstream.width));
  const PerThread<int32_t> integers(threads, 2 * room);
  const PerThread<uint16_t> shorts(threads,
                                   2 * room + static_cast<int64_t>(HashedSums::cells_for(x.nnz())));
  std::atomic<int64_t> added{0};
  parallel_for(threads, threads, [&](int64_t part) {
    const HashedSums plan{.x = x,
                          .upstream = op.upstream,
                          .columns = {64 * words[part], std::min(64 * words[part + 1], x.features)},
                          .row_ids = row_ids[part],
                          .sums = reals[part] + room,
                          .places = integers[part],
                          .values = reals[part],
                          .rows = integers[part] + room,
                          .slots = shorts[part],
                          .waiting = shorts[part] + room,
                          .table = shorts[part] + 2 * room};
    if (plan.columns.size() <= 0) return;
    const auto [entries, distinct] = kernels().sum_by_hash(plan);
    UpdatePlan step{with_rows(op, plan.row_ids, distinct, plan.sums)};
    step.ascends = false;
    update_part(step, {0, distinct}, {0, distinct});
    added += entries;
  });
  if (added != x.nnz()) throw MalformedBatch();
}

// The update prefetches only for later rows. These arrive while the bucket is summed.
void prefetch_first_rows(const Update& op, const int64_t* row_ids, int64_t count) {
  constexpr int64_t kBytes = 2048;
  const WeightAndMoments& tensors = op.tensors;
  const int64_t row_bytes = tensors.weight.row_bytes();
  for (int64_t k = 0; k < count && k * std::max(row_bytes, kCacheLine) < kBytes; ++k) {
    for (const void* array : {tensors.weight.data, tensors.first, tensors.second}) {
      for (int64_t at = 0; array != nullptr && at < std::min(row_bytes, kBytes); at += kCacheLine)
        prefetch(reinterpret_cast<uintptr_t>(array) + row_ids[k] * row_bytes + at);
    }
  }
}

void by_buckets(const Update& op, const Rows& x, const Strategy& strategy, const Context& context) {
  const Matrix& weight = op.tensors.weight;
  const bool is_transposed = strategy.method == Method::kTransposed ||
                             weight.width * size_of(sum_type(weight.type)) > kNarrowSumBytes;
  const int threads = threads_of(strategy, context);
  const int64_t most_rows = op.every_row ? x.features : x.nnz();
  const Buckets buckets(
      x, threads, least_buckets(6 * most_rows * ceil_div(weight.row_bytes(), kCacheLine), threads));
  const int64_t most = buckets.most_columns();
  const PerThread<std::byte> values(buckets.parts(),
                                    (is_transposed ? 1 : most) * weight.row_bytes());
  const PerThread<std::byte> sums(buckets.parts(), is_transposed ? 0 : most * kNarrowSumBytes);
  const PerThread<int64_t> all_ids(buckets.parts(), most);
  std::optional<Transposes> transposes;
  if (is_transposed) transposes.emplace(buckets, weight.type);

  buckets.for_each_as_threads_come_free([&](const Bucket& bucket, int64_t thread) {
    int64_t* const row_ids = all_ids[thread];
    std::copy_n(bucket.columns, bucket.distinct, row_ids);
    if (!op.every_row) prefetch_first_rows(op, row_ids, bucket.distinct);
    UpdatePlan part{with_rows(op, row_ids, bucket.distinct, values[thread])};
    const Range positions{0, bucket.distinct};
    Transpose by_column{};
    if (transposes) {
      by_column = transposes->take(bucket, thread);
      part.columns = &by_column;
    } else {
      kernels().sum_bucket({op.upstream, 1, part.gradient.values, false, sums[thread]}, bucket);
    }
    Range rows = buckets.columns_of(bucket);
    rows.end = std::min(rows.end, weight.rows);
    update_part(part, op.every_row ? rows : positions, positions);
  });
}

}  // namespace

void update_from_factors(const Update& op, const Context& context) {
  const CheckedBatch checked(op.x);
  const Rows& x = checked.rows();
  run_measured(plan_update(x, op.upstream, op.every_row, context), [&](const Strategy& strategy) {
    const int threads = threads_of(strategy, context);
    if (strategy.method == Method::kParts) return by_parts(op, x, threads, context);
    if (strategy.method == Method::kHashed) return by_hash(op, x, threads);
    if (scatters(strategy.method) && try_by_blocks(op, x, strategy, context)) return;
    if (strategy.method == Method::kRanges && try_by_ranges(op, x, threads)) return;
    if (strategy.method == Method::kColumns && try_by_columns(op, x, strategy, threads)) return;
    by_buckets(op, x, strategy, context);
  });
}

}  // namespace sl::cpu
