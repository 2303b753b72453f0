// A function with a stack of its own, which runs until it hands control back.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // `body` must never return.
  explicit Fiber(void (*body)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  void resume();          // from the scheduler
  static void suspend();  // from the running fiber

 private:
  static void enter();

  void (*body_)();
  std::byte* stack_;
  bool has_started_ = false;
  void* jump_buffer_[5] = {};
};

}  // namespace emulator
