#include "core/optim/history.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <span>
#include <stdexcept>

namespace sl {
namespace {

constexpr double kMostRelativeError = 1e-4;
constexpr double kDeadMomentum = 1e-9;
constexpr double kLeastSecondScale = 1e-20;  // keeps e_j and its pull within float32
constexpr double kLeastWeightScale = 1e-30;  // at zero, an infinite weight would become NaN

std::atomic<uint64_t> lineages{0};

// Denormal numbers are slow.
double unless_tiny(double x) { return std::abs(x) < 1e-150 ? 0 : x; }

void decay(Drift<double>& drift, const Adam<double>& rule) {
  drift.weight_from_weight = unless_tiny(drift.weight_from_weight * rule.shrink);
  drift.first_from_first = unless_tiny(drift.first_from_first * rule.first_keep);
  drift.second_from_second = unless_tiny(drift.second_from_second * rule.second_keep);
  for (double& pull : drift.pull) pull = unless_tiny(pull * rule.shrink);
}

void leave_logarithms(Drift<double>& drift) {
  for (const int point : {0, 1}) {
    drift.eps[point] = std::exp(drift.eps[point]);
    drift.pull[point] *= std::sqrt(drift.eps[point]);
  }
}

std::array<double, 5> numbers_of(const Adam<double>& rule) {
  return {rule.rate, rule.shrink, rule.first_keep, rule.second_keep, rule.eps};
}

bool is_moving(const Drift<double>& drift) {
  return drift.first_from_first > kDeadMomentum * std::sqrt(drift.second_from_second);
}

}  // namespace

bool History::record(const Rule& rule, const std::function<void()>& take_step) {
  if (steps_ == kMostSteps) return false;
  if (rule.is<Sgd>()) {
    take_step();
    record_sgd(rule.as<Sgd, double>());
    lineage_ = ++lineages;
  } else if (!rule.is<Adam>()) {
    throw std::invalid_argument("only SGD and Adam can be deferred");
  } else if (!record_adam(rule.as<Adam, double>(), take_step)) {
    return false;
  }
  ++steps_;
  return true;
}

void History::record_sgd(const Sgd<double>& rule) {
  // The step is linear, so it can be applied to each column of the drift's matrix.
  const auto advance = [&](double& weight, double& first) {
    const double gradient = rule.decay * weight;
    first = unless_tiny(rule.momentum * first + rule.gain * gradient);
    const double direction = rule.nesterov != 0 ? gradient + rule.momentum * first : first;
    weight = unless_tiny(weight - rule.rate * direction);
  };
  for (Drift<double>& drift : std::span(drifts_).first(steps_ + 1)) {
    advance(drift.weight_from_weight, drift.first_from_weight);
    advance(drift.weight_from_first, drift.first_from_first);
  }
}

bool History::advance(const Adam<double>& rule, Advance& next) const {
  if (steps_ > 0 && drifts_[0].weight_from_weight * rule.shrink < kLeastWeightScale) return false;
  const auto end = drifts_.begin() + steps_ + 1;
  next.from = lineage_;
  next.to = ++lineages;
  next.rule = rule;
  next.drifts.assign(end - 1 - std::ssize(moving_), end);
  next.terms.reserve(next.drifts.size());
  next.terms.assign(moving_.begin(), moving_.end());
  next.terms.push_back({.origin = std::log(rule.eps)});
  // Each entry's work is one long chain. In short loops the processor overlaps several of them.
  const size_t count = next.drifts.size();
  for (Drift<double>& drift : next.drifts) decay(drift, rule);
  for (size_t i = 0; i < count; ++i) add_term(next.terms[i], next.drifts[i], rule);
  bool is_sound = true;
  for (size_t i = 0; i < count; ++i) {
    is_sound &= fit(next.terms[i], next.drifts[i]) <= kMostRelativeError;
    is_sound &= next.drifts[i].second_from_second > kLeastSecondScale;
  }
  if (steps_ > 0 && !is_sound) return false;
  for (size_t i = 0; i < count; ++i) {
    if (next.terms[i].moments[0] != 0) leave_logarithms(next.drifts[i]);
  }
  return true;
}

bool History::record_adam(const Adam<double>& rule, const std::function<void()>& take_step) {
  // A model's tables mostly have the same history, so only the first of them pays for the fit.
  thread_local std::shared_ptr<const Advance> last;
  if (!last || last->from != lineage_ || numbers_of(last->rule) != numbers_of(rule)) {
    auto fresh = std::make_shared<Advance>();
    if (!advance(rule, *fresh)) return false;
    last = std::move(fresh);
  }
  const std::shared_ptr<const Advance> next = last;

  take_step();
  const auto oldest_moving = drifts_.begin() + (steps_ - std::ssize(moving_));
  std::for_each(drifts_.begin(), oldest_moving, [&](Drift<double>& drift) { decay(drift, rule); });
  std::ranges::copy(next->drifts, oldest_moving);
  const auto settled = std::ranges::find_if(next->drifts, is_moving) - next->drifts.begin();
  moving_.assign(next->terms.begin() + settled, next->terms.end());
  lineage_ = next->to;
  return true;
}

// `drift` has already decayed by this step.
void History::add_term(Terms& terms, const Drift<double>& drift, const Adam<double>& rule) {
  const double root = std::sqrt(drift.second_from_second);
  const double eps = rule.eps / root;
  const double position = std::log(eps) - terms.origin;
  double term = rule.rate * drift.first_from_first / (root * std::sqrt(eps));
  for (double& moment : terms.moments) {
    moment = moment * rule.shrink + term;
    term *= position;
  }
}

// Sets the drift's two terms, still in log(e), and returns about their largest relative error.
double History::fit(const Terms& terms, Drift<double>& drift) {
  const auto& [total, first, second, third, fourth] = terms.moments;
  if (total == 0) return 0;
  const double mean = first / total;
  const double square = mean * mean;
  // A variance this small is rounding, and changes nothing.
  const double variance = std::max(second / total - square, 1e-10);
  const double central3 = third / total - 3 * mean * second / total + 2 * mean * square;
  const double central4 =
      (fourth - 4 * mean * third + 6 * square * second) / total - 3 * square * square;

  const double middle = central3 / (2 * variance);
  const double spread = std::sqrt(variance + middle * middle);
  const double tilt = middle / spread;
  for (const int point : {0, 1}) {
    const double side = point == 0 ? -1 : 1;
    drift.eps[point] = terms.origin + mean + middle + side * spread;
    drift.pull[point] = total * (1 - side * tilt) / 2;
  }

  // sqrt(e) / (x + e) is a sech(u / 2) in u = log(e), whose fourth derivative is at most 5/16 of
  // it.
  const double residual = central4 - central3 * central3 / variance - variance * variance;
  return residual * (5.0 / 16) / 24;
}

}  // namespace sl
