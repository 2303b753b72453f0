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

// Each thread has an even share, which is cut into `parts` that get smaller. A thread that helps
// another with the last of them is then done at about the same time.
inline Range tapered_part(int64_t size, int64_t part, int64_t threads, int64_t parts) {
  const Range share = even_part(size, part / parts, threads);
  const auto before = [&](int64_t left) {
    return share.end - share.size() * left * left / (parts * parts);
  };
  return {before(parts - part % parts), before(parts - part % parts - 1)};
}

}  // namespace sl::cpu
