// Launches and shared memory. The emulator in the tests has its own version of this file.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/plan.h"
#include "cuda/platform.h"

namespace sl::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Runs blocks of kBlock threads.
template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int shared_bytes, Stream stream,
            std::type_identity_t<Arguments>... arguments) {
  if (blocks == 0) return;
  kernel<<<checked_blocks(blocks), kBlock, shared_bytes,
           static_cast<cudaStream_t>(stream.handle)>>>(arguments...);
  check(cudaGetLastError());
}

template <class T>
__device__ T* shared_memory() {
  extern __shared__ uint4 aligned_bytes[];
  return reinterpret_cast<T*>(aligned_bytes);
}

}  // namespace sl::cuda
