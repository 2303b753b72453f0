// The calls of a training step hand each other their data. Where cores are far apart, one thread
// may be the faster for the whole step, though it is the slower for each call taken alone.
#pragma once

#include <cstdint>

#include "cpu/contest.h"

namespace sl::cpu {

// A contest between leaving each short call to its own plan, and keeping them all on the caller's
// thread. It times stretches of whole steps, with all that happens between their calls.
class Sharing {
 public:
  Sharing() noexcept;

  // On one thread, such a call takes so little longer that trying is cheap.
  static bool is_short(int64_t cache_lines, int threads) {
    return cache_lines < (int64_t{1} << 20) / threads;
  }

  bool is_on() const { return used_.is_parallel || forwards_ > kMostForwardsInAStep; }

  // `now` is in seconds. A step that begins with another weight starts everything afresh.
  void note_call(const Problem& problem, double now);

 private:
  static constexpr int64_t kMostForwardsInAStep = 256;  // more in a row are an evaluation

  Contest contest_;
  Strategy used_;
  Problem first_{};       // of a step
  int64_t forwards_ = 0;  // in a row
  int64_t steps_ = 0;
  double start_ = 0;  // of this stretch
};

}  // namespace sl::cpu
