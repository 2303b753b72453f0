#pragma once

#include <cstdint>
#include <span>

#include "core/views.h"

namespace sl::cpu {

// 2^32 over the golden ratio. Its multiples spread evenly, where a stride could keep to one field
// of each row.
inline constexpr uint32_t kGoldenFraction = 2654435769U;

// Fills `sample` with some of `indices`, which must not be empty. They are not checked.
inline void draw_sample(const Array& indices, std::span<int64_t> sample) {
  with_index_type(indices.type, [&]<class Index>(Index) {
    uint32_t fraction = 0;
    for (int64_t& index : sample) {
      index = read_once(indices.as<Index>()[fraction * static_cast<uint64_t>(indices.size) >> 32]);
      fraction += kGoldenFraction;
    }
  });
}

}  // namespace sl::cpu
