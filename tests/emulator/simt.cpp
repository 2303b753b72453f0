#include "simt.h"

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "fiber.h"

namespace emulator {

Index thread_index;
Index block_index;

namespace {

constexpr int kLanes = 32;

enum class State : uint8_t { kReady, kAtBarrier, kAtShuffle, kAtBallot, kExited };

struct Thread {
  State state = State::kReady;
  uint32_t mask = 0;
  int source_lane = 0;
  uint64_t offered = 0;
  uint64_t received = 0;
};

class Schedule {
 public:
  Schedule() {
    const char* name = std::getenv("EMULATOR_SCHEDULE");
    name_ = name == nullptr ? "forward" : name;
    if (name_ != "forward" && name_ != "reversed") random_.seed(std::stoul(name_));
  }

  std::vector<uint32_t> order(uint32_t count) {
    std::vector<uint32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (name_ == "reversed") {
      std::ranges::reverse(numbers);
    } else if (name_ != "forward") {
      std::ranges::shuffle(numbers, random_);
    }
    return numbers;
  }

 private:
  std::string name_;
  std::minstd_rand random_;
};

// The state of the one grid that runs at a time.
std::mutex grid_mutex;
std::deque<Fiber> fibers;
std::vector<Thread> threads;
std::vector<uint8_t> shared;
const std::function<void()>* kernel;

void wait_in(State state) {
  threads[thread_index.x].state = state;
  Fiber::suspend();
}

void run_kernels_for_ever() {
  for (;;) {
    (*kernel)();
    wait_in(State::kExited);
  }
}

[[noreturn]] void fail(const std::string& what) {
  throw std::runtime_error("emulator: " + what + " in block " + std::to_string(block_index.x));
}

bool has_lane(uint32_t mask, int lane) { return lane >= 0 && lane < kLanes && (mask >> lane & 1); }

// Completes the warp operation that a lane waits at, if every lane in its mask is there too.
bool try_warp_operation(std::span<Thread> warp, int lane) {
  const State state = warp[lane].state;
  const uint32_t mask = warp[lane].mask;
  if (state != State::kAtShuffle && state != State::kAtBallot) return false;
  if (!has_lane(mask, lane)) fail("a mask leaves out its own lane");
  uint32_t votes = 0;
  for (int other = 0; other < kLanes; ++other) {
    if (!has_lane(mask, other)) continue;
    if (warp[other].state != state || warp[other].mask != mask) return false;
    votes |= static_cast<uint32_t>(warp[other].offered != 0) << other;
  }
  for (int other = 0; other < kLanes; ++other) {
    if (!has_lane(mask, other)) continue;
    Thread& thread = warp[other];
    if (!has_lane(mask, thread.source_lane)) fail("a shuffle reads a lane outside its mask");
    thread.received = state == State::kAtBallot ? votes : warp[thread.source_lane].offered;
    thread.state = State::kReady;
  }
  return true;
}

void run_warp(uint32_t number, const std::vector<uint32_t>& lanes) {
  const std::span warp(threads.data() + size_t{number} * kLanes, kLanes);
  for (bool moved = true; moved;) {
    for (const uint32_t lane : lanes) {
      thread_index.x = number * kLanes + lane;
      if (warp[lane].state == State::kReady) fibers[thread_index.x].resume();
    }
    moved = false;
    for (int lane = 0; lane < kLanes; ++lane) moved |= try_warp_operation(warp, lane);
  }
}

void run_block(Schedule& schedule) {
  const auto count = [](State state) { return std::ranges::count(threads, state, &Thread::state); };
  std::ranges::fill(shared, 0xFF);
  while (count(State::kExited) < std::ssize(threads)) {
    const std::vector<uint32_t> lanes = schedule.order(kLanes);
    for (const uint32_t warp : schedule.order(threads.size() / kLanes)) run_warp(warp, lanes);
    if (count(State::kAtBarrier) == std::ssize(threads)) {
      std::ranges::fill(threads, Thread{});
    } else if (count(State::kExited) < std::ssize(threads)) {
      fail("deadlock, with " + std::to_string(count(State::kAtBarrier)) +
           " threads at a barrier, " + std::to_string(count(State::kAtShuffle)) +
           " at a shuffle, " + std::to_string(count(State::kAtBallot)) + " at a ballot and " +
           std::to_string(count(State::kExited)) + " exited,");
    }
  }
}

uint64_t warp_operation(State state, uint32_t mask, uint64_t offered, int source_lane) {
  Thread& thread = threads[thread_index.x];
  thread = {state, mask, source_lane, offered, 0};
  Fiber::suspend();
  return thread.received;
}

}  // namespace

void run_grid(uint32_t blocks, int size, int shared_bytes, const std::function<void()>& body) {
  const std::scoped_lock lock(grid_mutex);
  if (size % kLanes != 0 || size > 1024 || shared_bytes > 48 << 10) fail("an impossible launch");
  while (std::ssize(fibers) < size) fibers.emplace_back(run_kernels_for_ever);
  shared = std::vector<uint8_t>(shared_bytes);  // of exactly that size, for the sanitizer
  kernel = &body;
  Schedule schedule;
  try {
    for (const uint32_t block : schedule.order(blocks)) {
      block_index.x = block;
      threads.assign(size, Thread{});
      run_block(schedule);
    }
  } catch (...) {
    fibers.clear();  // some are in the middle of the kernel
    throw;
  }
}

void* shared_memory() { return shared.data(); }

void barrier() { wait_in(State::kAtBarrier); }

uint64_t shuffle(uint32_t mask, uint64_t bits, int source_lane) {
  return warp_operation(State::kAtShuffle, mask, bits, source_lane);
}

uint32_t ballot(uint32_t mask, bool vote) {
  const int lane = static_cast<int>(thread_index.x % kLanes);
  return static_cast<uint32_t>(warp_operation(State::kAtBallot, mask, vote ? 1 : 0, lane));
}

}  // namespace emulator
