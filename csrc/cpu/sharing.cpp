#include "cpu/sharing.h"

namespace sl::cpu {
namespace {

constexpr int64_t kStepsInAStretch = 12;
constexpr int64_t kStepsBeforeTrying = 50 * kStepsInAStretch;  // a shorter run would not repay it

Candidates on_or_off() {
  Candidates candidates;
  candidates.guess.is_parallel = candidates.tries_threading = true;
  return candidates;
}

}  // namespace

Sharing::Sharing() noexcept : contest_(on_or_off()), used_(contest_.best()) {}

void Sharing::note_call(const Problem& problem, double now) {
  forwards_ = problem.operation == Operation::kForward ? forwards_ + 1 : 0;
  if (forwards_ != 1) return;  // a step begins with its first forward pass
  if (problem.width != first_.width || problem.features_scale != first_.features_scale) {
    *this = {};
    first_ = problem;
    forwards_ = 1;
  }
  ++steps_;
  if (steps_ < kStepsBeforeTrying || steps_ % kStepsInAStretch != 0) return;
  if (steps_ > kStepsBeforeTrying) contest_.record(used_, now - start_);
  used_ = contest_.next();
  start_ = now;
}

}  // namespace sl::cpu
