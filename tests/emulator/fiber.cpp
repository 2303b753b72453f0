// setcontext starts a fiber. Later switches use the compiler's own jumps, because swapcontext makes
// a system call each time and the tests switch a hundred million times.
#include "fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#define IF_SANITIZED(...) __VA_ARGS__
#else
#define IF_SANITIZED(...)
#endif

#define SWITCHES_STACKS __attribute__((noinline, no_sanitize("address", "undefined")))

namespace emulator {
namespace {

constexpr size_t kStackBytes = (64 << 10) + 4096;

Fiber* running = nullptr;
void* scheduler_jump_buffer[5];
IF_SANITIZED(const void* scheduler_stack; size_t scheduler_stack_bytes;)

SWITCHES_STACKS void jump(void** buffer) { __builtin_longjmp(buffer, 1); }

SWITCHES_STACKS void switch_to(void** from, void** to, const ucontext_t* start) {
  if (__builtin_setjmp(from) != 0) return;
  if (start != nullptr) setcontext(start);
  jump(to);
}

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
  void* pages = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  mprotect(pages, 4096, PROT_NONE);
  stack_ = static_cast<std::byte*>(pages);
}

Fiber::~Fiber() {
  IF_SANITIZED(ASAN_UNPOISON_MEMORY_REGION(stack_, kStackBytes);)
  munmap(stack_, kStackBytes);
}

void Fiber::enter() {
  IF_SANITIZED(__sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);)
  running->body_();
}

void Fiber::resume() {
  static ucontext_t start;
  const bool is_new = !has_started_;
  if (is_new) {
    getcontext(&start);
    start.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&start, enter, 0);
    has_started_ = true;
  }
  running = this;
  IF_SANITIZED(void* saved; __sanitizer_start_switch_fiber(&saved, stack_, kStackBytes);)
  switch_to(scheduler_jump_buffer, jump_buffer_, is_new ? &start : nullptr);
  IF_SANITIZED(__sanitizer_finish_switch_fiber(saved, nullptr, nullptr);)
}

void Fiber::suspend() {
  IF_SANITIZED(void* saved;
               __sanitizer_start_switch_fiber(&saved, scheduler_stack, scheduler_stack_bytes);)
  switch_to(running->jump_buffer_, scheduler_jump_buffer, nullptr);
  IF_SANITIZED(__sanitizer_finish_switch_fiber(saved, &scheduler_stack, &scheduler_stack_bytes);)
}

}  // namespace emulator
