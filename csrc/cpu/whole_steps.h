// The steps of several weights. A short step is too little work to divide, so each thread takes
// whole weights.
#pragma once

#include <span>

#include "core/operations.h"
#include "cpu/context.h"
#include "cpu/history.h"

namespace sl::cpu {

struct WholeStep {
  Update op;
  float* counter;         // may be null
  History* history;       // null unless the step is deferred
  bool is_taken = false;  // a history may refuse it
};

// The result is that of taking them in order. If it throws, each is taken whole or not at all.
void take_steps(std::span<WholeStep> steps, const Context& context);

}  // namespace sl::cpu
