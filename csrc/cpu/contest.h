#pragma once

#include "cpu/strategy.h"

namespace sl::cpu {

// Finds the fastest strategy from the times of real calls. The best so far takes turns with a
// rival that differs from it in one respect, until one has clearly won. Time lost to rivals is paid
// from a budget, which keeps it under 2% of the first 200 calls, and under 0.5% of later ones.
class Contest {
 public:
  Contest() = default;
  explicit Contest(const Candidates& candidates)
      : candidates_(candidates), best_(candidates.guess) {}

  Strategy next() const {
    return has_rival_ && best_time_ > 0 && (budget_ > 0 || is_warm_) ? rival_ : best_;
  }

  // `time` is for a unit of work, since batches differ in size.
  void record(const Strategy& used, double time);

  const Strategy& best() const { return best_; }
  int64_t calls() const { return calls_; }

 private:
  bool judge(double ratio);  // whether the rival has now won
  void find_rival();

  Candidates candidates_;
  Strategy best_;
  Strategy rival_;
  bool has_rival_ = false;
  bool is_warm_ = false;     // the last call only got things ready for the rival
  int change_ = -1;          // which one makes the rival
  int changes_in_vain_ = 0;  // since the last win or rest
  int rests_ = 0;            // modulo the number of reaches
  int lead_ = 0;             // of the rival
  double best_time_ = 0;     // in the call before this one, or else 0
  double usual_time_ = 0;    // the best's, when no rival had just run
  double budget_ = 1.25;     // in calls
  int64_t calls_ = 0;
  int64_t resumes_at_ = 2;  // the first calls meet cold caches and new pages
};

}  // namespace sl::cpu
