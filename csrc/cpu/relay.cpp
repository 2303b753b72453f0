#include "cpu/relay.h"

#include <algorithm>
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

bool Relay::run(int number) {
  Runner runner{number, Clock::duration::max()};
  bool is_sound = true;
  for (int alone = kNobody; alone == kNobody || alone == number; alone = alone_) {
    const int64_t leg = taken_.legs++;
    if (leg >= slices_ * groups_ * blocks_) break;
    is_sound &= run_leg(leg, runner);
  }
  return is_sound;
}

// A wait much longer than a leg means that the other runner has lost its core. Two that seldom run
// at the same moment would wait like that at every leg, so the first to notice goes on alone.
void Relay::wait_for(const Counter& done, int64_t legs, const Runner& runner) {
  constexpr std::chrono::microseconds kSpin(200);
  const auto has_come = [&] { return done.legs.load(std::memory_order_acquire) >= legs; };
  if (has_come()) return;
  const auto end_of_spin = Clock::now() + kSpin;
  while (!has_come()) {
    if (Clock::now() > end_of_spin) std::this_thread::yield();
  }
  if (int expected = kNobody; Clock::now() - end_of_spin > runner.last_leg)
    alone_.compare_exchange_strong(expected, runner.number);
}

// A leg is one block of columns, for one group of rows and one slice of the outputs.
bool Relay::run_leg(int64_t leg, Runner& runner) {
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
  Clock::duration work{};
  bool is_sound = true;
  for (int baton = 0; baton < batons; ++baton) {
    const auto [begin, most_end] = even_part(most_rows_, baton, batons);
    const int64_t end = std::clamp(group.size(), begin, most_end);
    wait_for(done_[baton], leg, runner);
    const auto start = Clock::now();
    prefetch_near(reinterpret_cast<uintptr_t>(&done_[(baton + 1) % batons]));
    if (first_column == 0) {
      std::memset(block.sums + begin * sum_bytes_, 0, (end - begin) * sum_bytes_);
      for (int64_t i = begin; i < end; ++i)
        next_[i].store(plan_.x.offsets[first_row + i], std::memory_order_relaxed);
    }
    if (begin < end) is_sound &= kernels().forward_block(plan_, block, {begin, end}, outputs);
    done_[baton].legs.store(leg + 1, std::memory_order_release);
    work += Clock::now() - start;
  }
  runner.last_leg = work;
  return is_sound;
}

}  // namespace sl::cpu
