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
void unblank_touched(const Matrix& parts, Range elements, T* totals) {
  for (int64_t part = 0; part < parts.rows; ++part) {
    const T* const own = parts.row<T>(part);
    for (int64_t i = elements.begin; i < elements.end; ++i)
      totals[i] += is_blank(own[i]) ? own[i] : 0;
  }
}

}  // namespace

PartSums::PartSums(const Rows& x, const Matrix& upstream, Sign sign, int threads)
    : parts_(parts_of_sum(x, upstream)),
      part_shape_{nullptr, upstream.type, x.features, upstream.width},
      sign_(sign),
      marks_in_a_part_(sign == Sign::kMarks ? 64 * ceil_div(x.features, 64) : 0),
      sums_(parts_ * part_shape_.bytes()),
      marks_(parts_ * marks_in_a_part_) {
  const Scratch<int32_t> cursors(x.count);
  std::atomic<int64_t> added{0};
  parallel_for(parts_, threads, [&](int64_t part) {
    const Range rows = rows_of_part(x, part, parts_);
    ScatterPlan own{{x.offsets + rows.begin, rows.size(), x.indices, x.values, x.features},
                    upstream,
                    part_shape_,
                    cursors.data() + rows.begin,
                    0,
                    sign,
                    marks_.data() + part * marks_in_a_part_};
    own.upstream.data = static_cast<std::byte*>(upstream.data) + rows.begin * upstream.row_bytes();
    own.out.data = sums_.data() + part * part_shape_.bytes();
    kernels().start_sums(own, x.features);
    kernels().find_runs(own.x, 0, own.next);
    added += kernels().scatter(own, {0, x.features});
  });
  if (added != x.nnz()) throw MalformedBatch();
}

int64_t PartSums::add_up(Range columns, void* dense, uint64_t* marks) const {
  const int64_t width = part_shape_.width;
  const Matrix by_part{sums_.data(), part_shape_.type, parts_, part_shape_.rows * width};
  const Range elements{columns.begin * width, columns.end * width};
  kernels().sum_rows(by_part, {0, parts_}, elements, sign_ == Sign::kBlanks ? kBlank : 0, dense);
  if (sign_ == Sign::kBlanks && are_denormals_flushed())
    with_sum_type(by_part.type,
                  [&]<class T>(T) { unblank_touched(by_part, elements, static_cast<T*>(dense)); });
  if (sign_ != Sign::kMarks) return 0;
  const int64_t words = ceil_div(columns.size(), 64);
  uint8_t* const of_all = marks_.data() + columns.begin;
  for (int64_t part = 1; part < parts_; ++part) {
    const uint8_t* const own = of_all + part * marks_in_a_part_;
    for (int64_t i = 0; i < 64 * words; ++i) of_all[i] |= own[i];
  }
  return kernels().pack_marks(of_all, words, marks);
}

void sum_touched_in_parts(const Rows& x, const Matrix& upstream, const AllocateRows& allocate,
                          int threads) {
  const int64_t row_bytes = upstream.row_bytes();
  const Scratch<std::byte> dense(x.features * row_bytes);
  const Scratch<uint64_t> marks(ceil_div(x.features, 64));
  const int64_t touched = PartSums(x, upstream, Sign::kMarks, threads)
                              .add_up({0, x.features}, dense.data(), marks.data());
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
