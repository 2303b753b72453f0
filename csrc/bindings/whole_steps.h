// The CPU's `update`, for several weights in one call.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <deque>
#include <vector>

#include "bindings/cpu_call.h"
#include "bindings/operations.h"
#include "cpu/whole_steps.h"

namespace sl::bindings {

// Holds a Python lock. Ctrl-C could come between taking it in Python and arranging its release.
class Locked {
 public:
  explicit Locked(handle lock) : release_(lock.attr("release")) { lock.attr("acquire")(); }
  ~Locked() {
    Py_XDECREF(PyObject_CallNoArgs(release_.ptr()));  // it cannot fail in the thread that holds it
  }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  pybind11::object release_;
};

// Takes QueuedSteps, as in sparse_linear/optim/_updaters.py. Returns what `update` would
// for each.
inline std::vector<bool> update_all(const pybind11::args& all) {
  const CpuCall call;
  std::deque<Locked> locks;
  std::vector<cpu::WholeStep> steps;
  for (const handle item : all) {
    const auto each = item.cast<tuple>();
    const auto given = each[0].cast<tuple>();
    cpu::History* const history = given[5].is_none() ? nullptr : &CpuCall::history_of(given[5]);
    if (history != nullptr) {
      require(pybind11::hasattr(each[1], "acquire"), "a deferred step", "have a lock");
      locks.emplace_back(each[1]);
      // Another thread's step has left these rows behind again.
      if (!pybind11::int_(history->steps()).equal(each[2])) history->close();
    }
    float* const counter = read_counter(given[4]);
    steps.push_back({read_step(call.read, given[0], given[1], given[2], given[3].cast<bool>(),
                               counter, history != nullptr, given[6]),
                     counter, history});
  }
  call.run([&](const auto& context) { cpu::take_steps(steps, context); });
  std::vector<bool> are_taken;
  are_taken.reserve(steps.size());
  for (const cpu::WholeStep& step : steps) are_taken.push_back(step.is_taken);
  return are_taken;
}

}  // namespace sl::bindings
