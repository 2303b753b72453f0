#include "cpu/whole_steps.h"

#include <algorithm>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "core/optim/rounding.h"
#include "cpu/base/parallel.h"
#include "cpu/operations.h"
#include "cpu/plan.h"
#include "cpu/tuner.h"

namespace sl::cpu {
namespace {

int64_t lines_of(const Update& op) {
  const Matrix& weight = op.tensors.weight;
  const int64_t entries = op.has_factors() ? op.x.nnz() : op.gradient.row_ids.size;
  return lines_of_stepping(op.every_row ? std::max(weight.rows, entries) : entries, weight);
}

int threads_for_steps(std::span<const WholeStep> steps, const Context& context) {
  constexpr int64_t kLinesLostByDividing = 1 << 13;
  constexpr int64_t kMostLines = 1 << 17;  // a longer step gains nearly in full from every thread
  int64_t total = 0;
  int64_t most = 0;
  for (const WholeStep& step : steps) {
    const int64_t lines = lines_of(step.op);
    total += lines;
    most = std::max(most, lines);
  }
  const int64_t if_divided = total / context.threads + std::ssize(steps) * kLinesLostByDividing;
  if (steps.size() < 2 || most > std::min(if_divided, kMostLines)) return 1;
  // Asked as for a short call, since these hand their rows to other cores as that would.
  return threads_for_call(std::min(total, kLinesLostByDividing), context.threads);
}

// Two parameters may be views of one tensor.
bool write_apart(std::span<const WholeStep> steps) {
  std::vector<std::pair<uintptr_t, int64_t>> written;
  const auto add = [&](const void* start, int64_t bytes) {
    if (start != nullptr) written.emplace_back(reinterpret_cast<uintptr_t>(start), bytes);
  };
  for (const WholeStep& step : steps) {
    const auto& [weight, first, second, largest] = step.op.tensors;
    const int64_t sums = weight.rows * (step.op.rule.is_rowwise() ? 1 : weight.width);
    add(weight.data, weight.bytes());
    for (const void* moment : {first, second, largest})
      add(moment, sums * size_of(sum_type(weight.type)));
    add(step.counter, sizeof(float));
    add(step.history, sizeof(History));
  }
  std::ranges::sort(written);
  const auto overlap = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  return std::ranges::adjacent_find(written, overlap) == written.end();
}

std::optional<History::Step> next_in_history(const WholeStep& step) {
  return step.history != nullptr ? step.history->next(step.op.rule) : std::nullopt;
}

void take(WholeStep& step, const std::optional<History::Step>& next, const Context& context) {
  if (step.history != nullptr && !next) return;
  if (next) step.op.mark = step.history->steps() + 1;
  update(step.op, context);
  if (next) step.history->add(*next);
  if (step.counter != nullptr)
    *step.counter = count_after_step(*step.counter, size_of(step.op.tensors.weight.type) == 2);
  step.is_taken = true;
}

}  // namespace

void take_steps(std::span<WholeStep> steps, const Context& context) {
  const int threads = threads_for_steps(steps, context);
  if (threads == 1 || !write_apart(steps)) {
    for (WholeStep& step : steps) take(step, next_in_history(step), context);
    return;
  }
  // On one thread, histories that are alike share this work.
  std::vector<std::optional<History::Step>> nexts(steps.size());
  std::ranges::transform(steps, nexts.begin(), next_in_history);
  std::vector<std::exception_ptr> errors(steps.size());
  parallel_for(std::ssize(steps), threads, [&](int64_t i) {
    try {
      take(steps[i], nexts[i], {1, context.cache_bytes, context.vector_bytes});
    } catch (...) {
      errors[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace sl::cpu
