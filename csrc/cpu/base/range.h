#pragma once

#include <cstdint>

#include "core/compiler.h"

namespace sl::cpu {

struct Range {
  int64_t begin;
  int64_t end;

  SL_INLINE int64_t size() const { return end - begin; }
  SL_INLINE bool contains(int64_t index) const {
    return static_cast<uint64_t>(index) - begin < static_cast<uint64_t>(size());
  }
};

inline Range even_part(int64_t size, int64_t part, int64_t parts) {
  return {size * part / parts, size * (part + 1) / parts};
}

// Cuts a thread's share into parts that get smaller. Another thread that helps with the last of
// them is then done at about the same time.
inline Range tapered_part(Range share, int64_t part, int64_t parts) {
  const auto before_the_last = [&](int64_t count) {
    return share.end - share.size() * count * count / (parts * parts);
  };
  return {before_the_last(parts - part), before_the_last(parts - part - 1)};
}

}  // namespace sl::cpu
