#pragma once

#include <cstdint>

namespace sl::cpu {

// What a call may use of the machine.
struct Context {
  int threads;
  int64_t cache_bytes;  // of one core's level 2 cache
  int64_t vector_bytes;
};

}  // namespace sl::cpu
