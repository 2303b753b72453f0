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

}  // namespace sl::cpu
