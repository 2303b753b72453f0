#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/base/threads.h"

namespace sl::cpu {

// Calls body(part), which must not throw, for each part in [0, parts). A thread starts on the part
// with its own number, which its cache may hold from the last loop, then takes whichever is next.
template <class Body>
void parallel_for(int64_t parts, int threads, const Body& body) {
  if (threads == 1 || parts == 1) {
    for (int64_t part = 0; part < parts; ++part) body(part);
    return;
  }
  std::atomic<int64_t> next{0};
  auto work = [&](int64_t thread) {
    for (int64_t part = thread; part < parts; part = threads + next++) body(part);
  };
  const Task task = [](int64_t begin, int64_t end, void* context) {
    for (int64_t thread = begin; thread < end; ++thread)
      (*static_cast<decltype(&work)>(context))(thread);
  };
  run_on_pool(threads, task, &work);
}

// As parallel_for; returns whether every call returned true.
template <class Body>
bool parallel_all(int64_t parts, int threads, const Body& body) {
  std::atomic<bool> all{true};
  parallel_for(parts, threads, [&](int64_t part) {
    if (!body(part)) all = false;
  });
  return all;
}

}  // namespace sl::cpu
