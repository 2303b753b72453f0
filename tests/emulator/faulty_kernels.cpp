// A block-wide sum, written correctly and with each of the faults that the emulator must reject.
// Usage: faulty_kernels FAULT. Exits with 0 only if the sum and the count are right.
#include <iostream>
#include <string_view>
#include <vector>

#include "cuda/pack.cuh"

using namespace sl::cuda;

__global__ void sum_and_count(std::string_view fault, float* numbers, float* out) {
  const uint32_t thread = threadIdx.x;
  const uint32_t lane = thread % kWarp;
  float sum = numbers[thread];
  if (fault == "misaligned load") sum = Pack<float, 4>(pack_at<4>(numbers + 1)).v[0];
  if (fault == "early exit" && lane == 5) return;
  const uint32_t mask = fault == "wrong mask" ? 0xFFFFU << (lane & 16) : 0xFFFFFFFF;
  for (int bit = 1; bit < kWarp; bit *= 2) sum += __shfl_xor_sync(mask, sum, bit);
  const uint32_t odd = __ballot_sync(fault == "lane outside mask" ? 1 : 0xFFFFFFFF, lane % 2 == 1);

  auto* of_warp = shared_memory<float>();
  if (lane == 0) of_warp[thread / kWarp + (fault == "shared overrun" ? 1 : 0)] = sum;
  if (fault != "missing barrier" && (fault != "divergent barrier" || thread < 64)) __syncthreads();
  if (thread != kWarp) return;
  out[0] = of_warp[0] + of_warp[1] + of_warp[2] + of_warp[3];
  out[fault == "out-of-bounds write" ? 2 : 1] = odd == 0xAAAAAAAA ? 16 : 0;
}

int main(int /*count*/, char** arguments) try {
  std::vector<float> numbers(kBlock, 1);
  std::vector<float> out(2);
  launch(sum_and_count, 1, kWarpsInBlock * sizeof(float), {}, arguments[1], numbers.data(),
         out.data());
  if (out[0] == kBlock && out[1] == 16) return 0;
  std::cerr << "wrong result\n";
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
