#include "cpu/tuner.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "cpu/base/threads.h"
#include "cpu/contest.h"
#include "cpu/sharing.h"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace sl::cpu {
namespace {

struct Record {
  Problem problem{};
  Methods runnable;
  Contest contest;
  uint64_t last_use = 0;  // 0 if it is empty
};

// A problem may be in any record of one set.
using Set = std::array<Record, 8>;

std::mutex mutex;
std::array<Set, 64> table;
uint64_t uses = 0;
std::optional<Pin> pinned;
Sharing sharing;

#ifndef _WIN32
// A child must not inherit the lock from a thread that it does not have.
void lock() noexcept { mutex.lock(); }
void unlock() noexcept { mutex.unlock(); }
[[maybe_unused]] const int kForkHandlers = pthread_atfork(lock, unlock, unlock);
#endif

Candidates only(const Pin& pin, const Candidates& offered) {
  const Strategy& guess = offered.guess;
  Candidates one;
  const Method method =
      pin.method && offered.runnable.has(*pin.method) ? *pin.method : guess.method;
  one.guess = {method, pin.is_parallel.value_or(guess.is_parallel),
               pin.streams.value_or(guess.streams),
               pin.reach.value_or(offered.reach_of(method).value_or(0))};
  return one;
}

bool stays_alone(int64_t cache_lines, int threads) {
  return !sharing.is_on() && Sharing::is_short(cache_lines, threads);
}

Contest& contest_of(const Plan& plan) {
  const Problem& problem = plan.problem;
  auto hash = static_cast<uint64_t>(problem.width);
  for (const int part : {static_cast<int>(problem.operation), problem.features_scale,
                         problem.rows_scale, problem.entries_scale})
    hash = hash * 37 + part;
  Set& set = table[hash % table.size()];
  auto record = std::ranges::find_if(set, [&](const Record& each) {  // NOLINT(*-qualified-auto)
    return each.problem == problem && each.runnable == plan.candidates.runnable;
  });
  if (record == set.end()) {
    record = std::ranges::min_element(set, {}, &Record::last_use);
    const Candidates& offered = plan.candidates;
    *record = {problem, offered.runnable, Contest(pinned ? only(*pinned, offered) : offered)};
  }
  record->last_use = ++uses;
  return record->contest;
}

}  // namespace

int threads_for_call(int64_t cache_lines, int threads) {
  if (threads_for(cache_lines, threads) == 1) return 1;
  const std::scoped_lock lock(mutex);
  return stays_alone(cache_lines, threads) ? 1 : threads;
}

Strategy choose_strategy(Plan& plan, double now) {
  const std::scoped_lock lock(mutex);
  if (!pinned) sharing.note_call(plan.problem, now);
  Candidates& candidates = plan.candidates;
  const bool may_share = candidates.guess.is_parallel || candidates.tries_threading;
  if (may_share && stays_alone(plan.work, plan.problem.threads)) {
    plan.problem.threads = 1;
    candidates.guess.is_parallel = candidates.tries_threading = false;
  }
  return contest_of(plan).next();
}

void record_time(const Plan& plan, const Strategy& used, double seconds) {
  const std::scoped_lock lock(mutex);
  contest_of(plan).record(used, seconds / static_cast<double>(std::max<int64_t>(plan.work, 1)));
}

void pin_strategy(const std::optional<Pin>& pin) {
  const std::scoped_lock lock(mutex);
  pinned = pin;
  table.fill({});
  sharing = {};
}

std::vector<Choice> chosen_strategies() {
  const std::scoped_lock lock(mutex);
  std::vector<Choice> choices;
  for (const Set& set : table) {
    for (const Record& record : set) {
      if (record.last_use > 0)
        choices.push_back({record.problem, record.contest.best(), record.contest.calls()});
    }
  }
  return choices;
}

}  // namespace sl::cpu
