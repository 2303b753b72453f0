// For each recent step, the drift of a row that has had no gradient since.
//
// Under SGD a missed step is linear in the weight and its momentum, so the drift is exact.
//
// Under Adam missed step j moves a weight by a_j * m / (sqrt(v) + e_j), where a_j and e_j are the
// same for all rows last seen together. Two terms of that form replace the sum: the Gauss rule in
// log(e), for the weights a_j / sqrt(e_j). In that variable the terms are smooth whatever v is, and
// the moments that give the rule also estimate its error.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/optim/drift.h"
#include "core/optim/rule.h"

namespace sl::cpu {

class History {
  class Advance;

 public:
  static constexpr int kMostSteps = 2048;

  struct Step {
    Rule rule;
    std::shared_ptr<const Advance> advance;  // only of Adam
  };

  History() : drifts_(kMostSteps) {}

  // What to add for a step, of SGD throughout or of Adam throughout. Nothing if the history is
  // closed or full, or would become inaccurate: bring every row up to date and start another. An
  // open one never refuses its first step.
  std::optional<Step> next(const Rule& rule) const;
  void add(const Step& step);

  // Both, with `take_step` in between. Returns false for a refusal. Neither that nor a throw
  // changes anything.
  bool record(const Rule& rule, const std::function<void()>& take_step);

  void close() { is_closed_ = true; }
  int steps() const { return steps_; }
  Drift<double>* drifts() { return drifts_.data(); }  // its address never changes

 private:
  void add_sgd(const Sgd<double>& rule);
  void add_adam(const Adam<double>& rule, std::shared_ptr<const Advance> advance);

  int steps_ = 0;
  bool is_closed_ = false;
  std::vector<Drift<double>> drifts_;
  std::shared_ptr<const Advance> last_;  // histories that share it have had the same steps
};

}  // namespace sl::cpu
