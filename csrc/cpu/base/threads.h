#pragma once

#include <cstdint>

namespace sl::cpu {

// One thread for work that is over before others could wake, and otherwise all of them: libgomp
// ends the threads that a smaller team leaves out, and PyTorch would then have to restart them.
inline int threads_for(int64_t cache_lines, int threads) {
  constexpr int64_t kSerialCacheLines = 8192;
  return cache_lines < kSerialCacheLines ? 1 : threads;
}

}  // namespace sl::cpu
