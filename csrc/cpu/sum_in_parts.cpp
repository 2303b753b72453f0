#include "cpu/sum_in_parts.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"

namespace sl::cpu {
namespace {

bool are_denormals_flushed() {
  const volatile float least_normal = std::numeric_limits<float>::min();
  return least_normal / 2 == 0;
}

// If they are, parts that nearly cancel add up to minus zero, which is blank.
template <class T>
void unblank_touched(const Matrix& parts, T* totals) {
  for (int64_t part = 0; part < parts.rows; ++part) {
    const T* const own = parts.row<T>(part);
    for (int64_t i = 0; i < parts.width; ++i) totals[i] += is_blank(own[i]) ? own[i] : 0;
  }
}

}  // namespace

int64_t sum_in_parts(const Rows& x, const Matrix& upstream, void* dense, Sign sign, uint64_t* marks,
                     int threads) {
  const int64_t parts = parts_of_sum(x, upstream);
  const int64_t bytes = x.features * upstream.row_bytes();
  const int64_t words = sign == Sign::kMarks ? ceil_div(x.features, 64) : 0;
  const Scratch<std::byte> sums(parts * bytes);
  const Scratch<uint8_t> all_marks(parts * 64 * words);
  const Scratch<int32_t> cursors(x.count);
  std::atomic<int64_t> added{0};
  parallel_for(parts, threads, [&](int64_t part) {
    const Range rows = rows_of_part(x, part, parts);
    ScatterPlan own{{x.offsets + rows.begin, rows.size(), x.indices, x.values, x.features},
                    upstream,
                    {sums.data() + part * bytes, upstream.type, x.features, upstream.width},
                    cursors.data() + rows.begin,
                    0,
                    sign,
                    all_marks.data() + part * 64 * words};
    own.upstream.data = static_cast<std::byte*>(upstream.data) + rows.begin * upstream.row_bytes();
    kernels().start_sums(own, x.features);
    kernels().find_runs(own.x, 0, own.next);
    added += kernels().scatter(own, {0, x.features});
  });
  if (added != x.nnz()) throw MalformedBatch();

  const Matrix by_part{sums.data(), upstream.type, parts, x.features * upstream.width};
  kernels().sum_rows(by_part, {0, parts}, sign == Sign::kBlanks ? kBlank : 0, dense);
  if (sign == Sign::kBlanks && are_denormals_flushed())
    with_sum_type(upstream.type,
                  [&]<class T>(T) { unblank_touched(by_part, static_cast<T*>(dense)); });
  uint8_t* const of_all = all_marks.data();
  for (int64_t part = 1; part < parts; ++part) {
    const uint8_t* const own = of_all + part * 64 * words;
    for (int64_t i = 0; i < 64 * words; ++i) of_all[i] |= own[i];
  }
  return kernels().pack_marks(of_all, words, marks);
}

void sum_touched_in_parts(const Rows& x, const Matrix& upstream, const AllocateRows& allocate,
                          int threads) {
  const int64_t row_bytes = upstream.row_bytes();
  const Scratch<std::byte> dense(x.features * row_bytes);
  const Scratch<uint64_t> marks(ceil_div(x.features, 64));
  const int64_t touched =
      sum_in_parts(x, upstream, dense.data(), Sign::kMarks, marks.data(), threads);
  const Scratch<int64_t> row_ids(touched + 8);
  kernels().list_marks(marks.data(), {0, x.features}, row_ids.data());
  const RowSparse out = allocate(touched);
  std::copy_n(row_ids.data(), touched, out.row_ids.as<int64_t>());
  for (int64_t k = 0; k < touched; ++k) {
    std::copy_n(dense.data() + row_ids[k] * row_bytes, row_bytes,
                static_cast<std::byte*>(out.values.data) + k * row_bytes);
  }
}

}  // namespace sl::cpu
