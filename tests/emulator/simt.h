// Runs a CUDA grid on the host, with a fiber for each thread of a block.
//
// A thread runs until it meets a barrier or a warp operation, and a warp runs as far as it can
// before the next begins, so a missing barrier shows. EMULATOR_SCHEDULE orders the blocks, warps
// and lanes: "forward" (the default), "reversed", or a number that seeds a random order.
// It is stricter than a GPU in one way: it is an error to wait for a thread that has exited.
#pragma once

#include <cstdint>
#include <functional>

namespace emulator {

struct Index {
  uint32_t x;
};

// Those of the running thread.
extern Index thread_index;
extern Index block_index;

// Throws std::runtime_error on a deadlock or a misused mask.
void run_grid(uint32_t blocks, int threads, int shared_bytes, const std::function<void()>& kernel);

// Every byte starts as 0xFF, which reads as NaN or -1.
void* shared_memory();

void barrier();
uint64_t shuffle(uint32_t mask, uint64_t bits, int source_lane);
uint32_t ballot(uint32_t mask, bool vote);

}  // namespace emulator
