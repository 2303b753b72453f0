#pragma once

#include <cstdint>
#include <vector>

#include "core/views.h"

namespace sl::cpu {

// 2^32 over the golden ratio. Its multiples spread evenly, where a stride could keep to one field
// of each row.
inline constexpr uint32_t kGoldenFraction = 2654435769U;

// Some of `indices`, which must not be empty. They are not checked.
inline std::vector<int64_t> sample_of(const Array& indices, int64_t count) {
  std::vector<int64_t> sample(count);
  with_index_type(indices.type, [&]<class Index>(Index) {
    uint32_t fraction = 0;
    for (int64_t& index : sample) {
      index = read_once(indices.as<Index>()[fraction * static_cast<uint64_t>(indices.size) >> 32]);
      fraction += kGoldenFraction;
    }
  });
  return sample;
}

}  // namespace sl::cpu
