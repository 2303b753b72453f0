#include "cpu/base/threads.h"

#include <atomic>
#include <stdexcept>

namespace sl::cpu {
namespace {

// From PyTorch's stable C interface. It returns 0 for success.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Task task,
                                void* context);

std::atomic<ParallelFor> pool{nullptr};

}  // namespace

void use_thread_pool(uintptr_t parallel_for) {
  pool = reinterpret_cast<ParallelFor>(parallel_for);  // NOLINT(performance-no-int-to-ptr)
}

void run_on_pool(int64_t count, Task task, void* context) {
  const ParallelFor parallel_for = pool;
  if (parallel_for == nullptr) return task(0, count, context);
  if (parallel_for(0, count, 1, task, context) != 0)
    throw std::runtime_error("PyTorch's thread pool could not run a kernel");
}

}  // namespace sl::cpu
