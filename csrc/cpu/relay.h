// A forward pass that takes one block of columns at a time, so that the block's weights stay in the
// core's cache while a group of long rows reads them.
//
// Two threads may run one relay. They take blocks in turns and hand each other the unfinished sums,
// so each row of the weight is read by one core, and the terms are still added in order.
#pragma once

#include <array>
#include <atomic>
#include <chrono>

#include "cpu/context.h"
#include "cpu/kernels/table.h"

namespace sl::cpu {

class Relay {
 public:
  Relay(const ForwardPlan& plan, Range rows, Range outputs, const Strategy& strategy, int runners,
        const Context& context);

  // For each runner, with a number of its own. One that comes late, or never, is not waited for.
  // Returns false on meeting an index that is out of range.
  bool run(int number);

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int64_t kMostRows = 256;  // in a group
  // A group's rows are handed over in this many parts, which leaves the runners some slack.
  static constexpr int kMostBatons = 3;
  static constexpr int kNobody = -1;

  struct Runner {
    int number;
    Clock::duration last_leg;  // without its waits
  };

  struct alignas(kCacheLine) Counter {
    std::atomic<int64_t> legs{0};
  };

  void wait_for(const Counter& done, int64_t legs, const Runner& runner);
  bool run_leg(int64_t leg, Runner& runner);

  const ForwardPlan& plan_;
  const Range rows_, outputs_;
  const int runners_;
  const int64_t slices_, sum_bytes_;
  const int64_t groups_, most_rows_;
  const int64_t block_columns_, blocks_;
  const Scratch<std::byte> sums_;
  std::atomic<int> alone_{kNobody};  // the runner that takes all further legs
  Counter taken_;
  std::array<Counter, kMostBatons> done_;
  std::array<std::atomic<int32_t>, kMostRows> next_;
};

}  // namespace sl::cpu
