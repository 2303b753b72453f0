#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/arithmetic.h"
#include "core/views.h"
#include "cpu/base/memory.h"

namespace sl::cpu {

// Fills `sample` with some of `indices`, which must not be empty. They are not checked. A stride
// could keep to one field of each row.
inline void draw_sample(const Array& indices, std::span<int64_t> sample) {
  with_index_type(indices.type, [&]<class Index>(Index) {
    uint32_t fraction = 0;
    for (int64_t& index : sample) {
      index = read_once(indices.as<Index>()[fraction * static_cast<uint64_t>(indices.size) >> 32]);
      fraction += kGoldenFraction;
    }
  });
}

// Whether threads that take even parts of [0, extent) get about as many of the indices each. Such
// parts stay the same from call to call, so a thread's cache keeps its own.
inline bool are_even_parts_fair(const Array& indices, int64_t extent, int threads) {
  constexpr int64_t kSamplesOfAThread = 64;
  const Scratch<int64_t> room((kSamplesOfAThread + 1) * threads);
  const std::span counts(room.data(), threads);
  const std::span sample(room.data() + threads, kSamplesOfAThread * threads);
  std::ranges::fill(counts, 0);
  draw_sample(indices, sample);
  const int64_t scale = (int64_t{threads} << 32) / std::max<int64_t>(extent, 1);
  for (const int64_t index : sample) {
    if (in_range(index, extent)) ++counts[index * scale >> 32];
  }
  return 3 * std::ranges::max(counts) <= 4 * kSamplesOfAThread;
}

}  // namespace sl::cpu
