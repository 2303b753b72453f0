// For each recent step, the drift of a row that has had no gradient since. Host code.
//
// Under SGD a missed step is linear in the weight and its momentum, so the drift is exact.
//
// Under Adam missed step j moves a weight by a_j * m / (sqrt(v) + e_j), where a_j and e_j are the
// same for all rows last seen together. Two terms of that form replace the sum: the Gauss rule in
// log(e), for the weights a_j / sqrt(e_j). In that variable the terms are smooth whatever v is, and
// the moments that give the rule also estimate its error.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/optim/drift.h"
#include "core/optim/rule.h"

namespace sl {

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
  // Sums of weight * (log(e) - origin)^k over the missed steps.
  struct Terms {
    double origin = 0;
    std::array<double, 5> moments{};
  };

  // The moving entries after one more step of Adam.
  struct Advance {
    uint64_t from = 0;  // the lineages before and after it
    uint64_t to = 0;
    Adam<double> rule{};
    std::vector<Drift<double>> drifts;
    std::vector<Terms> terms;
  };

  bool advance(const Adam<double>& rule, Advance& next) const;
  void record_sgd(const Sgd<double>& rule);
  bool record_adam(const Adam<double>& rule, const std::function<void()>& take_step);
  static void add_term(Terms& terms, const Drift<double>& drift, const Adam<double>& rule);
  static double fit(const Terms& terms, Drift<double>& drift);

  int steps_ = 0;
  uint64_t lineage_ = 0;  // histories that share it have had the same steps
  std::vector<Drift<double>> drifts_;
  std::vector<Terms> moving_;  // for the last drifts; before those, momentum has died away
};

}  // namespace sl
