// A batch whose offsets can be trusted, and its division among threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>

#include "core/views.h"
#include "cpu/base/memory.h"
#include "cpu/base/range.h"
#include "cpu/base/system.h"

namespace sl::cpu {

// Says only that a batch is bad. Python finds the fault and words the message, for every device.
struct MalformedBatch : std::exception {
  const char* what() const noexcept override { return "the batch changed while it was in use"; }
};

// What the kernels read. Offsets ascend from 0 to nnz; each index still needs checking.
struct Rows {
  const int32_t* offsets;
  int64_t count;
  Array indices;
  Array values;
  int64_t features;
  bool has_one_in_each_row = false;  // as a lookup has. Entry k is then that of row k

  SL_INLINE int64_t nnz() const { return indices.size; }
};

// Owns a checked copy of a batch's offsets, which no other thread can then alter.
class CheckedBatch {
 public:
  explicit CheckedBatch(const Batch& x);  // throws MalformedBatch
  const Rows& rows() const { return rows_; }

 private:
  Scratch<int32_t> offsets_;
  Rows rows_;
};

inline int64_t row_of_entry(const Rows& x, int64_t entry) {
  return std::upper_bound(x.offsets, x.offsets + x.count, entry) - x.offsets - 1;
}

// Writing a row costs about as much as reading this many entries.
inline constexpr int64_t kEntriesPerRow = 4;

inline int64_t cost(const Rows& x) { return x.nnz() + kEntriesPerRow * x.count; }

// The rows that make up a stretch of the cost.
inline Range rows_of_share(const Rows& x, Range share) {
  const auto cost_before = [&](const int32_t& offset) {
    return offset + kEntriesPerRow * (&offset - x.offsets);
  };
  // A row goes to the stretch that has its middle, which matters when the rows are few.
  const auto first_row_from = [&](int64_t target) {
    const auto is_before = [&](const int32_t& offset) {
      return cost_before(offset) + cost_before((&offset)[1]) < 2 * target;
    };
    return std::partition_point(x.offsets, x.offsets + x.count, is_before) - x.offsets;
  };
  return {first_row_from(share.begin), first_row_from(share.end)};
}

inline Range rows_of_part(const Rows& x, int64_t part, int64_t parts) {
  return rows_of_share(x, even_part(cost(x), part, parts));
}

}  // namespace sl::cpu
