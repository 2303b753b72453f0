#include <thrust/iterator/counting_iterator.h>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "cuda/launch.cuh"
#include "cuda/platform.h"

namespace sl::cuda {

const bool kIsEmulated = false;

void use_device(int index) { check(cudaSetDevice(index)); }

uint64_t capture_id(Stream stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream.handle), &status, &id));
  return id;
}

std::string build_description() {
  return "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
         std::to_string(CUDART_VERSION % 1000 / 10) + " for " SL_CUDA_ARCHITECTURES;
}

void forbid(void* /*data*/, int64_t /*bytes*/) {}

void sort_pairs(Temporary& temporary, DoubleBuffer<uint32_t>& keys, DoubleBuffer<uint64_t>& items,
                int32_t size, int bits, Stream stream) {
  cub::DoubleBuffer<uint32_t> cub_keys(keys.current, keys.spare);
  cub::DoubleBuffer<uint64_t> cub_items(items.current, items.spare);
  check(cub::DeviceRadixSort::SortPairs(temporary.data, temporary.bytes, cub_keys, cub_items, size,
                                        0, bits, static_cast<cudaStream_t>(stream.handle)));
  keys = {cub_keys.Current(), cub_keys.Alternate()};
  items = {cub_items.Current(), cub_items.Alternate()};
}

void select_run_ends(Temporary& temporary, EndsRun ends_run, uint32_t* ends, int32_t* count,
                     Stream stream) {
  check(cub::DeviceSelect::If(
      temporary.data, temporary.bytes, thrust::counting_iterator<uint32_t>(1), ends, count,
      static_cast<int32_t>(ends_run.size), ends_run, static_cast<cudaStream_t>(stream.handle)));
}

}  // namespace sl::cuda
