#pragma once

#include <omp.h>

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
#pragma omp parallel num_threads(threads)
  for (int64_t part = omp_get_thread_num(); part < parts; part = omp_get_num_threads() + next++) {
    body(part);
  }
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
