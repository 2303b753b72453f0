// Stands in for csrc/cuda/platform.cu. Like CUB, it overwrites its temporary storage and the spare
// buffers, and leaves a sort's result in whichever buffer the number of passes gives. Each call
// counts as one launch.
#include "cuda/platform.h"

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "queue.h"

namespace sl::cuda {
namespace {

bool only_sizes(Temporary& temporary, size_t needed) {
  if (temporary.data == nullptr) {
    temporary.bytes = needed;
    return true;
  }
  if (temporary.bytes < needed) throw std::runtime_error("too little temporary storage");
  return false;
}

}  // namespace

const bool kIsEmulated = true;

void use_device(int /*index*/) {}

// The emulator has no captures of its own, but may be linked to a stand-in for the runtime.
uint64_t capture_id(Stream stream) {
  using GetInfo = int (*)(void*, int*, uint64_t*, void*, void*, void*, void*);
  const auto get = reinterpret_cast<GetInfo>(dlsym(RTLD_DEFAULT, "cudaStreamGetCaptureInfo"));
  int status = 0;
  uint64_t id = 0;
  if (get != nullptr) get(stream.handle, &status, &id, nullptr, nullptr, nullptr, nullptr);
  return id;
}

std::string build_description() { return "the emulator"; }

void forbid(void* data, int64_t bytes) { ASAN_POISON_MEMORY_REGION(data, bytes); }

void sort_pairs(Temporary& temporary, DoubleBuffer<uint32_t>& keys, DoubleBuffer<uint64_t>& items,
                int32_t size, int bits, Stream /*stream*/) {
  if (only_sizes(temporary, 1000 + size)) return;
  const uint32_t* given_keys = keys.current;
  const uint64_t* given_items = items.current;
  for (int sorted = 0; sorted < bits; sorted += 8) {
    std::swap(keys.current, keys.spare);
    std::swap(items.current, items.spare);
  }
  emulator::submit([=] {
    std::memset(temporary.data, 0xFF, temporary.bytes);
    std::vector<std::pair<uint32_t, uint64_t>> pairs;
    for (int32_t k = 0; k < size; ++k) pairs.emplace_back(given_keys[k], given_items[k]);
    std::ranges::stable_sort(pairs, {},
                             [&](const auto& pair) { return pair.first << (32 - bits); });
    for (int32_t k = 0; k < size; ++k) {
      std::tie(keys.current[k], items.current[k]) = pairs[k];
      items.spare[k] = keys.spare[k] = UINT32_MAX;
    }
  });
}

void select_run_ends(Temporary& temporary, EndsRun ends_run, uint32_t* ends, int32_t* count,
                     Stream /*stream*/) {
  if (only_sizes(temporary, 2000)) return;
  emulator::submit([=] {
    std::memset(temporary.data, 0xFF, temporary.bytes);
    *count = 0;
    for (uint32_t end = 1; end <= ends_run.size; ++end) {
      if (ends_run(end)) ends[(*count)++] = end;
    }
  });
}

}  // namespace sl::cuda
