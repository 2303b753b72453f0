#pragma once

#include <cstddef>
#include <functional>

#include "core/views.h"

namespace sl::cpu {

// A vector whose elements are only moved, and so may be of any type.
struct Bytes {
  std::byte* data;
  int64_t element_size;
  int64_t size;
};

struct Entries {
  Bytes indices;
  Bytes values;
};

// Copies the given int64 rows of a CSR matrix, which may have more than 2^31 entries. It fills
// `out_offsets`, then calls `allocate` with the number of entries and fills what that returns.
// Throws MalformedBatch if a row or its offsets lead out of bounds. Columns are not checked.
void gather_rows(const Array& offsets, const Entries& source, const Array& rows,
                 int64_t* out_offsets, const std::function<Entries(int64_t)>& allocate);

}  // namespace sl::cpu
