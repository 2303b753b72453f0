#include "cpu/gather_rows.h"

#include <cstring>

#include "core/arithmetic.h"
#include "cpu/rows.h"

namespace sl::cpu {
namespace {

void copy(const Bytes& source, const Scratch<Range>& spans, int64_t count, std::byte* out) {
  constexpr int64_t kAhead = 4;
  const int64_t size = source.element_size;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count)
      prefetch(reinterpret_cast<uintptr_t>(source.data + spans[i + kAhead].begin * size));
    std::memcpy(out, source.data + spans[i].begin * size, spans[i].size() * size);
    out += spans[i].size() * size;
  }
}

}  // namespace

void gather_rows(const Array& offsets, const Entries& source, const Array& rows,
                 int64_t* out_offsets, const std::function<Entries(int64_t)>& allocate) {
  const Scratch<Range> spans(rows.size);
  int64_t total = out_offsets[0] = 0;
  with_index_type(offsets.type, [&]<class Offset>(Offset) {
    for (int64_t i = 0; i < rows.size; ++i) {
      const int64_t row = read_once(rows.as<int64_t>()[i]);
      if (!in_range(row, offsets.size - 1)) throw MalformedBatch();
      const Range span{read_once(offsets.as<Offset>()[row]),
                       read_once(offsets.as<Offset>()[row + 1])};
      if (span.begin < 0 || span.end < span.begin || span.end > source.indices.size) {
        throw MalformedBatch();
      }
      spans[i] = span;
      out_offsets[i + 1] = total += span.size();
    }
  });
  const Entries out = allocate(total);
  if (total == 0) return;
  copy(source.indices, spans, rows.size, out.indices.data);
  copy(source.values, spans, rows.size, out.values.data);
}

}  // namespace sl::cpu
