#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "bindings/arguments.h"
#include "cpu/base/system.h"
#include "cpu/base/threads.h"
#include "cpu/context.h"
#include "cpu/history.h"
#include "cpu/instruction_set.h"

namespace sl::bindings {

// One call on the CPU, on PyTorch's threads.
class CpuCall {
  static constexpr int64_t kBriefBytes = 16 << 10;

 public:
  // Calls body(context) with the GIL released, unless it passes over so few bytes that it would be
  // done before another thread could wake.
  template <class Body>
  void run(const Body& body, int64_t bytes = kBriefBytes) const {
    std::optional<pybind11::gil_scoped_release> unlocked;
    if (bytes >= kBriefBytes) unlocked.emplace();
    body(cpu::Context{cpu::pool_threads(), cpu::core_cache_bytes(), cpu::vector_bytes()});
  }

  static cpu::History& history_of(handle history) {
    if (!pybind11::isinstance<cpu::History>(history))
      throw pybind11::type_error("expected a History");
    return history.cast<cpu::History&>();
  }

  // History::record, which calls step(its number).
  template <class Step>
  static bool record(handle history, handle /*numbers*/, const Rule& rule, const Step& step) {
    cpu::History& own = history_of(history);
    return own.record(rule, [&] { step(own.steps() + 1); });
  }

  const Arguments read{dlpack::Device{dlpack::kCpu, 0}};
};

}  // namespace sl::bindings
