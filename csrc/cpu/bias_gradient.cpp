// torch.sum would do, but its rounding depends on the number of threads.
#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/copy.h"
#include "cpu/kernels/table.h"
#include "cpu/operations.h"
#include "cpu/tuner.h"

namespace sl::cpu {

void bias_gradient(const Matrix& upstream, const Array& out, double beta, const Context& context,
                   void* copy) {
  constexpr int64_t kBlockRows = 128;
  const int64_t blocks = ceil_div(upstream.rows, kBlockRows);
  const int64_t width = upstream.width;
  if (copy != nullptr && blocks / 4 < context.threads) {  // too few to share the copy evenly
    cpu::copy(upstream, copy, context);
    copy = nullptr;
  }
  with_real_type(upstream.type, [&]<class T>(T) {
    const Scratch<Sum<T>> sums((blocks + 1) * width);
    // A thread takes the rows that it takes in a copy of them, which its cache may then hold.
    const int threads = copy != nullptr
                            ? threads_for_copy(upstream.bytes(), context)
                            : threads_for_call(upstream.bytes() / kCacheLine, context.threads);
    parallel_for(threads, threads, [&](int64_t part) {
      const Range own = even_part(blocks, part, threads);
      for (int64_t block = own.begin; block < own.end; ++block) {
        const Range rows{block * kBlockRows, std::min((block + 1) * kBlockRows, upstream.rows)};
        if (copy != nullptr && width > 0) {
          std::memcpy(static_cast<T*>(copy) + rows.begin * width, upstream.row<T>(rows.begin),
                      rows.size() * upstream.row_bytes());
        }
        kernels().sum_rows(upstream, rows, {0, width}, 0, sums.data() + block * width);
      }
    });
    Sum<T>* total = sums.data() + blocks * width;
    kernels().sum_rows({sums.data(), sum_type(upstream.type), blocks, width}, {0, blocks},
                       {0, width}, 0, total);
    for (int64_t i = 0; i < width; ++i)
      out.as<T>()[i] = narrow<T>(static_cast<Sum<T>>(beta) * total[i]);
  });
}

}  // namespace sl::cpu
