#include "cpu/contest.h"

#include <algorithm>
#include <optional>

namespace sl::cpu {
namespace {

constexpr double kBudgetOfACall = 0.004;
constexpr double kMostBudget = 1.25;
constexpr double kCallsOfSavings = 4;  // what a winner saves in so many pays for more trials
constexpr int kLeadToWin = 3;
constexpr int kLeadToLose = -2;
constexpr int64_t kLongestRest = 4096;

constexpr int kChanges = kMethods + 5;

// The likeliest gains come first.
std::optional<Strategy> changed(Strategy strategy, int change, int rests,
                                const Candidates& candidates) {
  if (change < kMethods) {
    const auto method = static_cast<Method>(change);
    if (method == strategy.method || !candidates.plausible.has(method)) return {};
    strategy.method = method;
    if (const auto first = candidates.reach_of(method))  // later rounds give it each of the others
      strategy.reach = *first ^ rests;
  } else if (change == kMethods) {
    if (candidates.tries_threading) strategy.is_parallel = !strategy.is_parallel;
  } else if (change == kMethods + 1) {
    if (candidates.tries_streaming) strategy.streams = !strategy.streams;
  } else {
    const int reaches[] = {strategy.reach - 1, strategy.reach + 1, strategy.reach ^ 2};
    strategy.reach = reaches[change - kMethods - 2];
    const bool exists = strategy.reach >= 0 && strategy.reach <= kLongestReach;
    if (!exists || !candidates.reach_of(strategy.method)) return {};
  }
  return strategy;
}

// Its first call wakes the other threads, or moves the weights between their caches.
bool needs_warming(const Strategy& rival, const Strategy& best) {
  const bool begins_a_relay = rival.method == Method::kRelay && best.method != Method::kRelay;
  return rival.is_parallel && (!best.is_parallel || begins_a_relay);
}

}  // namespace

void Contest::record(const Strategy& used, double time) {
  ++calls_;
  budget_ = std::min(budget_ + kBudgetOfACall, kMostBudget);
  // A rival also pays for the next call, which it may have slowed through the caches. A call that
  // the system held up must not end the search.
  const bool is_steady = usual_time_ == 0 || (used == best_ && best_time_ > 0);
  if (!is_steady) budget_ -= std::clamp(time / usual_time_ - 1, -0.5, used == best_ ? 0.5 : 2.0);
  const bool is_trial = has_rival_ && used == rival_ && best_time_ > 0;
  is_warm_ = is_trial && !is_warm_ && time > best_time_ && needs_warming(rival_, best_);
  if (is_warm_) return;
  // The rival must not win by having slowed the call that it is compared with.
  const bool has_won = is_trial && judge(time / std::min(best_time_, usual_time_));
  const bool was_held_up = used == best_ && time < 0.8 * usual_time_;  // in its last steady call
  if (is_steady || has_won || was_held_up) usual_time_ = time;
  if (!has_rival_ && calls_ > resumes_at_) find_rival();
  best_time_ = used == best_ ? time : 0;
}

bool Contest::judge(double ratio) {
  const int margin = ratio < 0.8 || ratio > 1.15 ? 2 : 1;
  lead_ += ratio < 0.98 ? margin : -margin;
  if (lead_ >= kLeadToWin) {
    best_ = rival_;
    budget_ += kCallsOfSavings * (1 - ratio);
    changes_in_vain_ = 0;
  }
  has_rival_ = lead_ > kLeadToLose && lead_ < kLeadToWin;
  return lead_ >= kLeadToWin;
}

void Contest::find_rival() {
  while (changes_in_vain_++ < kChanges) {
    change_ = (change_ + 1) % kChanges;
    if (const auto rival = changed(best_, change_, rests_, candidates_); rival && *rival != best_) {
      rival_ = *rival;
      has_rival_ = true;
      lead_ = 0;
      return;
    }
  }
  changes_in_vain_ = 0;
  rests_ = (rests_ + 1) % 4;
  resumes_at_ = calls_ + std::min(calls_, kLongestRest);
}

}  // namespace sl::cpu
