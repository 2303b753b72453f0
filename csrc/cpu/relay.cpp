#include "cpu/relay.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "core/arithmetic.h"

namespace sl::cpu {
namespace {

constexpr int64_t kMostSumBytes = 128 << 10;

// Of a row's sums in the widest of the slices, which are whole cache lines.
int64_t sum_bytes_of(Range outputs, Type type, int64_t slices) {
  const int64_t in_a_line = kCacheLine / size_of(type);
  return ceil_div(outputs.size(), slices * in_a_line) * in_a_line * size_of(sum_type(type));
}

// Returns whether that took so long that the other runner must have lost its core.
bool wait_until(const std::atomic<int64_t>& legs, int64_t count) {
  using Clock = std::chrono::steady_clock;
  const auto has_come = [&] { return legs.load(std::memory_order_acquire) >= count; };
  if (has_come()) return false;
  const auto patience = Clock::now() + std::chrono::microseconds(200);
  bool is_late = false;
  while (!has_come()) {
    is_late = Clock::now() > patience;
    if (is_late) std::this_thread::yield();
  }
  return is_late;
}

}  // namespace

// Handing over costs time at each block, so two runners take blocks of twice the size.
Relay::Relay(const ForwardPlan& plan, Range rows, Range outputs, const Strategy& strategy,
             int runners, const Context& context)
    : plan_(plan),
      rows_(rows),
      outputs_(outputs),
      runners_(runners),
      slices_(ceil_div(outputs.size() * size_of(plan.out.type), kWidestBlockBytes)),
      sum_bytes_(sum_bytes_of(outputs, plan.out.type, slices_)),
      groups_(ceil_div(rows.size(), std::min(kMostRows, kMostSumBytes / sum_bytes_))),
      most_rows_(ceil_div(rows.size(), std::max<int64_t>(groups_, 1))),
      block_columns_(runners * columns_in_a_block(strategy,
                                                  outputs.size() * size_of(plan.out.type) / slices_,
                                                  context)),
      blocks_(std::max<int64_t>(ceil_div(plan.x.features, block_columns_), 1)),
      sums_(most_rows_ * sum_bytes_) {}

bool Relay::run() {
  bool is_sound = true;
  for (int64_t leg = taken_.legs++; leg < slices_ * groups_ * blocks_; leg = taken_.legs++) {
    bool was_held_up = false;
    is_sound &= run_leg(leg, was_held_up);
    // Two that seldom run at the same moment would wait for each other at every leg.
    if (was_held_up && !has_lost_a_runner_.exchange(true)) break;
  }
  return is_sound;
}

// A leg is one block of columns, for one group of rows and one slice of the outputs.
bool Relay::run_leg(int64_t leg, bool& was_held_up) {
  const int64_t first_column = leg % blocks_ * block_columns_;
  const Range group = even_part(rows_.size(), leg / blocks_ % groups_, groups_);
  const Range outputs = slice_of(outputs_, plan_.out.type, leg / blocks_ / groups_, slices_);
  const int64_t first_row = rows_.begin + group.begin;
  const int64_t ahead = (leg + runners_) % blocks_ * block_columns_;
  const ColumnBlock block{.group = {first_row, first_row + group.size()},
                          .end = std::min(first_column + block_columns_, plan_.x.features),
                          .fetched = {ahead, ahead + block_columns_},
                          .sums = sums_.data(),
                          .row_bytes = sum_bytes_,
                          .next = next_.data()};
  const int batons = runners_ > 1 ? kMostBatons : 1;
  bool is_sound = true;
  for (int baton = 0; baton < batons; ++baton) {
    const auto [begin, most_end] = even_part(most_rows_, baton, batons);
    const int64_t end = std::clamp(group.size(), begin, most_end);
    was_held_up |= wait_until(done_[baton].legs, leg);
    prefetch_near(reinterpret_cast<uintptr_t>(&done_[(baton + 1) % batons]));
    if (first_column == 0) {
      std::memset(block.sums + begin * sum_bytes_, 0, (end - begin) * sum_bytes_);
      for (int64_t i = begin; i < end; ++i)
        next_[i].store(plan_.x.offsets[first_row + i], std::memory_order_relaxed);
    }
    if (begin < end) is_sound &= kernels().forward_block(plan_, block, {begin, end}, outputs);
    done_[baton].legs.store(leg + 1, std::memory_order_release);
  }
  return is_sound;
}

}  // namespace sl::cpu
