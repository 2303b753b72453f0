// Stands in for csrc/cuda/launch.cuh, and for the parts of the CUDA language that kernels use.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "cuda/plan.h"
#include "cuda/platform.h"
#include "queue.h"
#include "simt.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

inline const emulator::Index& threadIdx = emulator::thread_index;
inline const emulator::Index& blockIdx = emulator::block_index;

inline void __syncthreads() { emulator::barrier(); }

inline uint32_t __ballot_sync(uint32_t mask, bool vote) { return emulator::ballot(mask, vote); }

// No other fiber can run in between.
inline int32_t atomicExch(int32_t* place, int32_t value) { return std::exchange(*place, value); }

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int lane_bits) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(mask, bits, static_cast<int>(threadIdx.x % 32) ^ lane_bits);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

namespace sl::cuda {

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int shared_bytes, Stream /*stream*/,
            std::type_identity_t<Arguments>... arguments) {
  if (blocks == 0) return;
  emulator::submit([=] {
    emulator::run_grid(checked_blocks(blocks), kBlock, shared_bytes, [&] { kernel(arguments...); });
  });
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

}  // namespace sl::cuda
