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
  const uint32_t row = row_of(x, k, 0, static_cast<uint32_t>(x.rows()));
  const int64_t column = number_at(x.indices, k);
  // The others get a key of their own, or they would join a good column's run.
  const bool counts = in_range(column, x.features) && is_in_row(x, k, row);
  keys[k] = static_cast<uint32_t>(counts ? column : x.features);
  uint32_t low = k;
  if (size_of(x.values.type) == 4) low = x.values.as<uint32_t>()[k];
  if (size_of(x.values.type) == 2) low = x.values.as<uint16_t>()[k];
  items[k] = uint64_t{row} << 32 | low;
}

__device__ void write_column(const SortedEntries& sorted, const PaddedIds& ids, uint32_t slot) {
  const auto count = static_cast<uint32_t>(*sorted.out.count);
  int64_t column = sorted.source.features;
  if (slot < count) {
    column = sorted.keys[sorted.out.x.offsets.as<uint32_t>()[slot + 1] - 1];
    sorted.out.columns[slot] = static_cast<uint32_t>(column);
  }
  if (slot < ids.size) ids.row_ids[slot] = column;
}

__global__ void __launch_bounds__(kBlock, kLeastResidentBlocks)
    unpack_items(const SortedEntries sorted, const PaddedIds ids) {
  const uint32_t k = thread_number();
  const Array& values = sorted.source.values;
  const Batch& out = sorted.out.x;
  if (k >= values.size) return;
  const auto low = static_cast<uint32_t>(sorted.items[k]);
  out.indices.as<uint32_t>()[k] = static_cast<uint32_t>(sorted.items[k] >> 32);
  if (size_of(values.type) == 8) out.values.as<uint64_t>()[k] = values.as<uint64_t>()[low];
  if (size_of(values.type) == 4) out.values.as<uint32_t>()[k] = low;
  if (size_of(values.type) == 2) out.values.as<uint16_t>()[k] = static_cast<uint16_t>(low);

  if (k == 0) out.offsets.as<uint32_t>()[0] = 0;
  if (k < out.rows()) write_column(sorted, ids, k);
}

}  // namespace

SortedEntries sort_by_column(const Batch& x, int32_t* count, const Context& context) {
  const int64_t nnz = x.nnz();
  const int64_t room = most_columns(x);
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
      context.buffers(4 * nnz, 4 * nnz, 8 * nnz, 8 * nnz, 4 * (room + 1), 4 * room, 4,
                      static_cast<int64_t>(std::max(for_sort.bytes, for_select.bytes)));
  keys = {static_cast<uint32_t*>(keys_a), static_cast<uint32_t*>(keys_b)};
  items = {static_cast<uint64_t*>(items_a), static_cast<uint64_t*>(items_b)};
  for_sort.data = for_select.data = temporary;
  if (count == nullptr) count = static_cast<int32_t*>(own_count);

  launch(pack_items, ceil_div(nnz, kBlock), 0, stream, x, keys.current, items.current);
  sort_pairs(for_sort, keys, items, size, bits, stream);
  ends_run.keys = keys.current;
  select_run_ends(for_select, ends_run, static_cast<uint32_t*>(offsets) + 1, count, stream);

  // The sort is done with its spare buffers, which now take the result.
  const Transposed out{.x = {.offsets = {offsets, Type::kInt32, room + 1},
                             .indices = {keys.spare, Type::kInt32, nnz},
                             .values = {items.spare, x.values.type, nnz},
                             .features = x.rows()},
                       .count = count,
                       .columns = static_cast<uint32_t*>(columns)};
  return {x, keys.current, items.current, out};
}

Transposed transpose(const SortedEntries& sorted, const PaddedIds& ids, const Context& context) {
  launch(unpack_items, ceil_div(sorted.source.nnz(), kBlock), 0, context.stream, sorted, ids);
  return sorted.out;
}

}  // namespace sl::cuda
