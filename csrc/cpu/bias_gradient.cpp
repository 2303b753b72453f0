// torch.sum would do, but its rounding depends on the number of threads.
#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"

namespace sl::cpu {

void bias_gradient(const Matrix& upstream, const Array& out, double beta, const Context& context) {
  constexpr int64_t kBlockRows = 128;
  const int64_t blocks = ceil_div(upstream.rows, kBlockRows);
  const int64_t width = upstream.width;
  with_real_type(upstream.type, [&]<class T>(T) {
    const Scratch<Sum<T>> sums((blocks + 1) * width);
    parallel_for(
        blocks, threads_for(upstream.bytes() / kCacheLine, context.threads), [&](int64_t block) {
          const Range rows{block * kBlockRows, std::min((block + 1) * kBlockRows, upstream.rows)};
          kernels().sum_rows(upstream, rows, sums.data() + block * width);
        });
    Sum<T>* total = sums.data() + blocks * width;
    kernels().sum_rows({sums.data(), sum_type(upstream.type), blocks, width}, {0, blocks}, total);
    for (int64_t i = 0; i < width; ++i)
      out.as<T>()[i] = narrow<T>(static_cast<Sum<T>>(beta) * total[i]);
  });
}

}  // namespace sl::cpu
