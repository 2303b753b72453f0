// A thread for each pack of each row to update. When that is every row, a thread searches
// the gradient's sorted row ids for its own, so no dense gradient is needed.
#include "core/arithmetic.h"
#include "cuda/elements.cuh"
#include "cuda/operations.h"

namespace sl::cuda {
namespace {

// The position of a row among ascending ids, or -1.
__device__ int64_t find(const Array& row_ids, int64_t row) {
  int64_t first = 0;
  for (int64_t end = row_ids.size; first < end;) {
    const int64_t middle = (first + end) / 2;
    if (row_ids.as<int64_t>()[middle] < row) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first < row_ids.size && row_ids.as<int64_t>()[first] == row ? first : -1;
}

template <class T, int kPack>
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    update_packs(const Update op, const Rule<Sum<T>> rule, const int64_t rows) {
  const int64_t width = op.tensors.weight.width;
  const int64_t element = (int64_t{blockIdx.x} * kBlock + threadIdx.x) * kPack;
  const int64_t item = element / width;
  const int64_t output = element % width;
  if (item >= rows) return;
  const int64_t row = op.every_row ? item : op.gradient.row_ids.as<int64_t>()[item];
  const int64_t position = op.every_row ? find(op.gradient.row_ids, row) : item;
  if (!in_range(row, op.tensors.weight.rows)) return;

  Pack<T, kPack> gradient{};
  if (position >= 0) gradient = pack_at<kPack>(op.gradient.values.row<T>(position) + output);
  change_pack<T, kPack>(op.tensors, row * width + output, [&](Element<Sum<T>>& x, int i) {
    step(x, widen(gradient.v[i]), rule, op.tensors, SquareRoot{});
  });
}

template <class T, int kPack>
void launch_for(Pack<T, kPack> /*kind*/, const Update& op, Stream stream) {
  const int64_t rows = op.every_row ? op.tensors.weight.rows : op.gradient.row_ids.size;
  const int64_t blocks = ceil_div(rows * op.tensors.weight.width / kPack, kBlock);
  launch(update_packs<T, kPack>, blocks, 0, stream, op, op.rule.as<Sum<T>>(), rows);
}

}  // namespace

void update(const Update& op, const Context& context) {
  with_pack(op.tensors.weight.type, pack_for(op.tensors, op.gradient.values.data),
            [&](auto kind) { launch_for(kind, op, context.stream); });
}

}  // namespace sl::cuda
