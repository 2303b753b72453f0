#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

CheckedBatch::CheckedBatch(const Batch& x)
    : offsets_(x.offsets.size), rows_{offsets_.data(), x.rows(), x.indices, x.values, x.features} {
  if (!kernels().copy_offsets(x.offsets, x.nnz(), offsets_.data())) throw MalformedBatch();
  rows_.has_one_in_each_row =
      x.nnz() == x.rows() && kernels().is_counting(offsets_.data(), x.rows());
}

void validate(const Array& offsets, const Array& indices, int64_t features,
              const Context& context) {
  const CheckedBatch checked({offsets, indices, {}, features});
  const int threads =
      threads_for(indices.size * size_of(indices.type) / kCacheLine, context.threads);
  const auto check = [&](int64_t part) {
    return kernels().indices_in_range(indices, even_part(indices.size, part, threads), features);
  };
  if (!parallel_all(threads, threads, check)) throw MalformedBatch();
}

}  // namespace sl::cpu
