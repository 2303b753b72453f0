#include "cpu/history.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <span>
#include <stdexcept>

#include "cpu/kernels/table.h"

namespace sl::cpu {
namespace {

constexpr double kMostRelativeError = 1e-4;
constexpr double kDeadMomentum = 1e-9;
constexpr double kLeastSecondScale = 1e-20;  // keeps e_j and its pull within float32
constexpr double kLeastWeightScale = 1e-30;  // at zero, an infinite weight would become NaN

std::atomic<uint64_t> advances{0};

double unless_tiny(double x) { return std::abs(x) < kTinyDrift ? 0 : x; }

std::array<double, 5> numbers_of(const Adam<double>& rule) {
  return {rule.rate, rule.shrink, rule.first_keep, rule.second_keep, rule.eps};
}

}  // namespace

// The last entries of a history after a step of Adam. Before those, momentum has died away.
class History::Advance {
 public:
  Advance(const Advance* before, const Adam<double>& rule)
      : before_(number_of(before)),
        rule_(rule),
        count_(before == nullptr ? 1 : before->count_ - before->settled_ + 1),
        stride_(ceil_div(count_, 8) * 8),
        numbers_(kArrays * stride_) {
    // In the order of MovingDrifts. Copies of it fill the last vector.
    const double of_a_new_entry[kCarried] = {1, 1, 1, std::log(rule.eps), 0, 0, 0, 0, 0};
    for (int i = 0; i < kCarried; ++i) {
      if (before != nullptr) std::copy_n(before->array(i) + before->settled_, count_ - 1, array(i));
      std::fill(array(i) + count_ - 1, array(i + 1), of_a_new_entry[i]);
    }
    const MovingDrifts all = entries();
    kernels().advance_drifts(all, rule);
    for (int64_t i = 0; i < count_; ++i)
      is_sound_ &= all.errors[i] <= kMostRelativeError && all.second[i] > kLeastSecondScale;
    while (settled_ < count_ &&
           !(all.first[settled_] > kDeadMomentum * std::sqrt(all.second[settled_])))
      ++settled_;
  }

  bool follows(const Advance* before, const Adam<double>& rule) const {
    return before_ == number_of(before) && numbers_of(rule_) == numbers_of(rule);
  }
  bool is_sound() const { return is_sound_; }
  int64_t count() const { return count_; }

  void write(Drift<double>* drifts) const {
    const MovingDrifts all = entries();
    for (int64_t i = 0; i < count_; ++i) {
      drifts[i] = {.weight_from_weight = all.weight[i],
                   .first_from_first = all.first[i],
                   .second_from_second = all.second[i],
                   .pull = {all.pull[0][i], all.pull[1][i]},
                   .eps = {all.eps[0][i], all.eps[1][i]}};
    }
  }

 private:
  static constexpr int kArrays = 14;
  static constexpr int kCarried = 9;  // from step to step

  static uint64_t number_of(const Advance* advance) {
    return advance == nullptr ? 0 : advance->number_;
  }
  double* array(int i) const { return numbers_.data() + i * stride_; }
  MovingDrifts entries() const {
    return {count_,
            array(0),
            array(1),
            array(2),
            array(3),
            {array(4), array(5), array(6), array(7), array(8)},
            {array(9), array(10)},
            {array(11), array(12)},
            array(13)};
  }

  uint64_t number_ = ++advances;
  uint64_t before_;
  Adam<double> rule_;
  int64_t count_;
  int64_t stride_;
  Scratch<double> numbers_;
  int64_t settled_ = 0;  // how many at the front have just stopped moving
  bool is_sound_ = true;
};

std::optional<History::Step> History::next(const Rule& rule) const {
  if (is_closed_ || steps_ == kMostSteps) return {};
  if (rule.is<Sgd>()) return Step{rule, nullptr};
  if (!rule.is<Adam>()) throw std::invalid_argument("only SGD and Adam can be deferred");
  const auto adam = rule.as<Adam, double>();
  if (steps_ > 0 && drifts_[0].weight_from_weight * adam.shrink < kLeastWeightScale) return {};
  // A model's tables mostly have the same history, so only the first of them pays for the fit.
  thread_local std::shared_ptr<const Advance> latest;
  if (!latest || !latest->follows(last_.get(), adam))
    latest = std::make_shared<const Advance>(last_.get(), adam);
  if (steps_ > 0 && !latest->is_sound()) return {};
  return Step{rule, latest};
}

void History::add(const Step& step) {
  if (step.advance) {
    add_adam(step.rule.as<Adam, double>(), step.advance);
  } else {
    add_sgd(step.rule.as<Sgd, double>());
  }
  ++steps_;
}

bool History::record(const Rule& rule, const std::function<void()>& take_step) {
  const std::optional<Step> step = next(rule);
  if (!step) return false;
  take_step();
  add(*step);
  return true;
}

void History::add_sgd(const Sgd<double>& rule) {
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

void History::add_adam(const Adam<double>& rule, std::shared_ptr<const Advance> advance) {
  const int64_t settled = steps_ + 1 - advance->count();
  kernels().scale_drifts(drifts_.data(), settled,
                         {.weight_from_weight = rule.shrink,
                          .first_from_first = rule.first_keep,
                          .second_from_second = rule.second_keep,
                          .pull = {rule.shrink, rule.shrink},
                          .eps = {1, 1}});
  advance->write(drifts_.data() + settled);
  last_ = std::move(advance);
}

}  // namespace sl::cpu
