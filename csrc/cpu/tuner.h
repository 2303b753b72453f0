// The process's choice of a strategy for each kind of problem that it has met lately.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "cpu/strategy.h"

namespace sl::cpu {

struct Plan {
  Problem problem;
  Candidates candidates;
  int64_t work;  // in cache lines
};

// As threads_for, for a whole call. A short one also takes one thread if that makes steps faster.
int threads_for_call(int64_t cache_lines, int threads);

// It may confine the plan to one thread. `now` is in seconds.
Strategy choose_strategy(Plan& plan, double now);
void record_time(const Plan& plan, const Strategy& used, double seconds);

// Calls body(strategy) once.
template <class Body>
void run_measured(Plan plan, const Body& body) {
  const auto now = [] {
    const auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(time).count();
  };
  const double start = now();
  const Strategy strategy = choose_strategy(plan, start);
  body(strategy);
  record_time(plan, strategy, now() - start);
}

// Replaces parts of each guess, where they can run. Nothing is measured meanwhile.
struct Pin {
  std::optional<Method> method;
  std::optional<bool> is_parallel;
  std::optional<bool> streams;
  std::optional<int> reach;
};

// Also forgets every choice.
void pin_strategy(const std::optional<Pin>& pin);

struct Choice {
  Problem problem;
  Strategy strategy;
  int64_t calls;
};

std::vector<Choice> chosen_strategies();

}  // namespace sl::cpu
