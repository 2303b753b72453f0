// A radix sort by column, over only the bits that a column can have. The kernels around it have a
// thread for each entry.
#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "cuda/launch.cuh"
#include "cuda/rows.h"
#include "cuda/transpose.h"

namespace sl::cuda {
namespace {

__device__ uint32_t thread_number() { return blockIdx.x * kBlock + threadIdx.x; }

// An item is an entry's row, above its value. A float64 does not fit, so its position stands in.
__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    pack_items(const Batch x, uint32_t* const keys, uint64_t* const items) {
  const uint32_t k = thread_number();
  if (k >= x.nnz()) return;
  // Cut to the sorted bits, a bad column would join a good one's run.
  const int64_t column = number_at(x.indices, k);
  keys[k] = static_cast<uint32_t>(in_range(column, x.features) ? column : x.features);
  uint32_t low = k;
  if (size_of(x.values.type) == 4) low = x.values.as<uint32_t>()[k];
  if (size_of(x.values.type) == 2) low = x.values.as<uint16_t>()[k];
  items[k] = uint64_t{row_of(x, k, 0, static_cast<uint32_t>(x.rows()))} << 32 | low;
}

__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    unpack_items(const Array values, const uint32_t* const keys, const uint64_t* const items,
                 const Transposed out, uint32_t* const columns) {
  const uint32_t k = thread_number();
  if (k >= values.size) return;
  const auto low = static_cast<uint32_t>(items[k]);
  out.x.indices.as<uint32_t>()[k] = static_cast<uint32_t>(items[k] >> 32);
  if (size_of(values.type) == 8) out.x.values.as<uint64_t>()[k] = values.as<uint64_t>()[low];
  if (size_of(values.type) == 4) out.x.values.as<uint32_t>()[k] = low;
  if (size_of(values.type) == 2) out.x.values.as<uint16_t>()[k] = static_cast<uint16_t>(low);

  auto* offsets = out.x.offsets.as<uint32_t>();
  if (k == 0) offsets[0] = 0;
  if (k < static_cast<uint32_t>(*out.count)) columns[k] = keys[offsets[k + 1] - 1];
}

__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    widen_columns(const uint32_t* const columns, const Array out) {
  const uint32_t k = thread_number();
  if (k < out.size) out.as<int64_t>()[k] = columns[k];
}

}  // namespace

Transposed transpose(const Batch& x, int32_t* count, const Context& context) {
  const int64_t nnz = x.nnz();
  const int64_t most_columns = std::min(nnz, x.features);
  const auto size = static_cast<int32_t>(nnz);
  const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(x.features)));
  const Stream stream = context.stream;

  DoubleBuffer<uint32_t> keys{};
  DoubleBuffer<uint64_t> items{};
  EndsRun ends_run{nullptr, static_cast<uint32_t>(nnz), static_cast<uint32_t>(x.features)};
  Temporary for_sort;
  Temporary for_select;
  sort_pairs(for_sort, keys, items, size, bits, stream);
  select_run_ends(for_select, ends_run, nullptr, nullptr, stream);

  const auto [keys_a, keys_b, items_a, items_b, offsets, columns, own_count, temporary] =
      context.buffers(4 * nnz, 4 * nnz, 8 * nnz, 8 * nnz, 4 * (most_columns + 1), 4 * most_columns,
                      4, static_cast<int64_t>(std::max(for_sort.bytes, for_select.bytes)));
  keys = {static_cast<uint32_t*>(keys_a), static_cast<uint32_t*>(keys_b)};
  items = {static_cast<uint64_t*>(items_a), static_cast<uint64_t*>(items_b)};
  for_sort.data = for_select.data = temporary;
  if (count == nullptr) count = static_cast<int32_t*>(own_count);

  const int64_t blocks = ceil_div(nnz, kBlock);
  launch(pack_items, blocks, 0, stream, x, keys.current, items.current);
  sort_pairs(for_sort, keys, items, size, bits, stream);
  ends_run.keys = keys.current;
  select_run_ends(for_select, ends_run, static_cast<uint32_t*>(offsets) + 1, count, stream);

  // The sort is done with its spare buffers, which now take the result.
  const Transposed out{.x = {.offsets = {offsets, Type::kInt32, most_columns + 1},
                             .indices = {keys.spare, Type::kInt32, nnz},
                             .values = {items.spare, x.values.type, nnz},
                             .features = x.rows()},
                       .count = count,
                       .columns = static_cast<uint32_t*>(columns)};
  launch(unpack_items, blocks, 0, stream, x.values, keys.current, items.current, out,
         static_cast<uint32_t*>(columns));
  return out;
}

void copy_columns(const Transposed& transposed, const Array& out, const Context& context) {
  launch(widen_columns, ceil_div(out.size, kBlock), 0, context.stream, transposed.columns, out);
}

}  // namespace sl::cuda
