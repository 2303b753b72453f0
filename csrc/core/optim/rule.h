// Every optimizer's step, for the CPU and for CUDA. A rule is a type in rules/ that has
//
//   kName        the name of the Python class whose fields fill its own, in order
//   kKeeps       its moments
//   step()       the step of one element, or of a vector of them. A moment not kept reads as zero
//
// A row-wise rule keeps one number a row, as `second`, and has for_row() in place of step().
#pragma once

#include <cstring>
#include <string_view>

#include "core/optim/rules/adagrad.h"
#include "core/optim/rules/adam.h"
#include "core/optim/rules/ftrl.h"
#include "core/optim/rules/sgd.h"

namespace sl {

template <template <class> class... Kinds>
struct RuleAmong {
  static constexpr int kMostNumbers = 12;

  int kind = -1;
  double numbers[kMostNumbers] = {};

  // Its kind is -1 if no rule has that name.
  static RuleAmong named(std::string_view name) {
    RuleAmong rule;
    int position = 0;
    ((name == Kinds<double>::kName ? rule.kind = position : 0, ++position), ...);
    return rule;
  }

  int size() const {
    constexpr int kSizes[] = {sizeof(Kinds<double>) / sizeof(double)...};
    return kSizes[kind];
  }

  bool is_rowwise() const {
    constexpr bool kAnswers[] = {kIsRowwise<Kinds>...};
    return kAnswers[kind];
  }

  KeptMoments keeps() const {
    constexpr KeptMoments kAnswers[] = {Kinds<double>::kKeeps...};
    return kAnswers[kind];
  }

  template <template <class> class Kind>
  bool is() const {
    return kind == named(Kind<double>::kName).kind;
  }

  template <template <class> class Kind, class Real>
  Kind<Real> as() const {
    Real rounded[kMostNumbers];
    static_assert(sizeof(Kind<Real>) <= sizeof rounded);
    for (int i = 0; i < kMostNumbers; ++i) rounded[i] = static_cast<Real>(numbers[i]);
    Kind<Real> rule;
    std::memcpy(&rule, rounded, sizeof rule);
    return rule;
  }

  // Calls `body` with the rule as its own type.
  template <class Real, class Body>
  void visit(const Body& body) const {
    int position = 0;
    ((kind == position++ ? body(as<Kinds, Real>()) : void()), ...);
  }
};

using Rule = RuleAmong<Sgd, Adagrad, RowwiseAdagrad, Adam, Ftrl>;

}  // namespace sl
