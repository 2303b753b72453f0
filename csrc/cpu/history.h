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
#include <vector>

#include "core/optim/drift.h"
#include "core/optim/rule.h"

namespace sl::cpu {

class History {
 public:
  static constexpr int kMostSteps = 2048;

  History() : drifts_(kMostSteps) {}

  // Adds a step, of SGD throughout or of Adam throughout. Returns false, and changes nothing, if
  // the history is full or would become inaccurate: bring every row up to date and start another. A
  // first step is never refused.
  // It calls `take_step` in between, and changes nothing if that throws.
  bool record(const Rule& rule, const std::function<void()>& take_step);

  int steps() const { return steps_; }
  Drift<double>* drifts() { return drifts_.data(); }  // its address never changes

 private:
  class Advance;

  void record_sgd(const Sgd<double>& rule);
  bool record_adam(const Adam<double>& rule, const std::function<void()>& take_step);

  int steps_ = 0;
  std::vector<Drift<double>> drifts_;
  std::shared_ptr<const Advance> last_;  // histories that share it have had the same steps
};

}  // namespace sl::cpu
