// The threads are PyTorch's, so there is no runtime to link and no second pool to compete with.
#pragma once

#include <cstdint>

namespace sl::cpu {

using Task = void (*)(int64_t begin, int64_t end, void* context);

// Takes the addresses of `torch_parallel_for` and `torch_get_num_threads`. Until then, the calling
// thread does all the work.
void use_thread_pool(uintptr_t parallel_for, uintptr_t get_num_threads);

// As torch.get_num_threads(), up to a limit, since each thread takes scratch space.
int pool_threads();

// Divides [0, count) among the pool's threads, and returns when they are done.
void run_on_pool(int64_t count, Task task, void* context);

// One thread for work that is over before others could wake, and otherwise all of them.
inline int threads_for(int64_t cache_lines, int threads) {
  constexpr int64_t kSerialCacheLines = 8192;
  return cache_lines < kSerialCacheLines ? 1 : threads;
}

}  // namespace sl::cpu
