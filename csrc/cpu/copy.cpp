#include "cpu/copy.h"

#include <algorithm>
#include <cstring>

#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"
#include "cpu/tuner.h"

namespace sl::cpu {
namespace {

void copy_part(const Array& source, void* target, Range part) {
  const int64_t first = part.begin * size_of(source.type);
  if (part.size() == 0) return;
  std::memcpy(static_cast<std::byte*>(target) + first, source.as<std::byte>() + first,
              part.size() * size_of(source.type));
}

}  // namespace

// A line is read, fetched to be written, and written.
int threads_for_copy(int64_t bytes, const Context& context) {
  return threads_for_call(3 * bytes / kCacheLine, context.threads);
}

void copy(const Matrix& source, void* target, const Context& context) {
  const Array all{source.data, source.type, source.rows * source.width};
  const int threads = threads_for_copy(source.bytes(), context);
  parallel_for(threads, threads,
               [&](int64_t part) { copy_part(all, target, even_part(all.size, part, threads)); });
}

void copy_and_validate(const Batch& source, const Batch& target, const Context& context) {
  copy_part(source.offsets, target.offsets.data, {0, source.offsets.size});
  const CheckedBatch checked(target);
  const int64_t entry_bytes = size_of(source.indices.type) + size_of(source.values.type);
  const int threads = threads_for_copy(source.nnz() * entry_bytes, context);
  const auto take = [&](Range own) {
    // It is still in the L2 cache when it is checked. Short copies are slow to take lines that
    // another core has read.
    constexpr int64_t kChunk = 1 << 15;
    for (int64_t first = own.begin; first < own.end; first += kChunk) {
      const Range entries{first, std::min(first + kChunk, own.end)};
      copy_part(source.values, target.values.data, entries);
      copy_part(source.indices, target.indices.data, entries);
      if (!kernels().indices_in_range(target.indices, entries, target.features)) return false;
    }
    return true;
  };
  // The caller's thread is often done first, since its cache has the source.
  const int64_t lines = source.nnz() * entry_bytes / kCacheLine;
  if (!parallel_stretches(source.nnz(), lines, threads, take)) throw MalformedBatch();
}

}  // namespace sl::cpu
