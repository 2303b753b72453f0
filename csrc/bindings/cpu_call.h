#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

#include "bindings/arguments.h"
#include "cpu/base/system.h"
#include "cpu/context.h"

namespace sl::bindings {

// One call on the CPU, from Python's number of threads.
class CpuCall {
 public:
  using Place = int;

  explicit CpuCall(Place threads) : threads_(std::min(threads, kMostThreads)) {
    require(threads > 0, "threads", "be positive");
  }

  // Calls body(context) with the GIL released.
  template <class Body>
  void run(const Body& body) const {
    const pybind11::gil_scoped_release unlocked;
    body(cpu::Context{threads_, cpu::core_cache_bytes()});
  }

  const Arguments read;

 private:
  static constexpr int kMostThreads = 256;  // each takes scratch space

  int threads_;
};

}  // namespace sl::bindings
