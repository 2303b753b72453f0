#include "cpu/base/threads.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace sl::cpu {
namespace {

// From PyTorch's stable C interface. They return 0 for success.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Task task,
                                void* context);
using GetNumThreads = int32_t (*)(uint32_t* threads);

std::atomic<ParallelFor> pool{nullptr};
std::atomic<GetNumThreads> size_of_pool{nullptr};

}  // namespace

// NOLINTBEGIN(performance-no-int-to-ptr)
void use_thread_pool(uintptr_t parallel_for, uintptr_t get_num_threads) {
  pool = reinterpret_cast<ParallelFor>(parallel_for);
  size_of_pool = reinterpret_cast<GetNumThreads>(get_num_threads);
}
// NOLINTEND(performance-no-int-to-ptr)

int pool_threads() {
  constexpr uint32_t kMostThreads = 256;
  const GetNumThreads get = size_of_pool;
  uint32_t threads = 1;
  if (get == nullptr || get(&threads) != 0) return 1;
  return static_cast<int>(std::clamp<uint32_t>(threads, 1, kMostThreads));
}

void run_on_pool(int64_t count, Task task, void* context) {
  const ParallelFor parallel_for = pool;
  if (parallel_for == nullptr) return task(0, count, context);
  if (parallel_for(0, count, 1, task, context) != 0)
    throw std::runtime_error("PyTorch's thread pool could not run a kernel");
}

}  // namespace sl::cpu
