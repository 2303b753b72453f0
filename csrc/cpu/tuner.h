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
  int64_t work;  // in any unit that is the same for all calls of the problem
};

Strategy choose_strategy(const Plan& plan);
void record_time(const Plan& plan, const Strategy& used, double seconds);

// Calls body(strategy) once.
template <class Body>
void run_measured(const Plan& plan, const Body& body) {
  using Clock = std::chrono::steady_clock;
  const Strategy strategy = choose_strategy(plan);
  const auto start = Clock::now();
  body(strategy);
  record_time(plan, strategy, std::chrono::duration<double>(Clock::now() - start).count());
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
