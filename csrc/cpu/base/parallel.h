#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/base/range.h"
#include "cpu/base/system.h"
#include "cpu/base/threads.h"

namespace sl::cpu {

// Calls body(thread), which must not throw, for each of the threads.
template <class Body>
void on_each_thread(int threads, Body body) {
  const Task task = [](int64_t begin, int64_t end, void* context) {
    for (int64_t thread = begin; thread < end; ++thread) (*static_cast<Body*>(context))(thread);
  };
  run_on_pool(threads, task, &body);
}

// Calls body(part), which must not throw, for each part in [0, count). A thread takes its own share
// of them in order, since its cache may hold that from the last loop, and then helps the others.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  if (threads == 1 || count == 1) {
    for (int64_t part = 0; part < count; ++part) body(part);
    return;
  }
  if (count == threads) return on_each_thread(threads, std::cref(body));
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next;
  };
  const auto share_of = [&](int64_t owner) { return even_part(count, owner, threads); };
  std::vector<Share> shares(threads);
  for (int owner = 0; owner < threads; ++owner) shares[owner].next = share_of(owner).begin;
  on_each_thread(threads, [&](int64_t thread) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (thread + turn) % threads;
      const int64_t end = share_of(owner).end;
      std::atomic<int64_t>& next = shares[owner].next;
      while (next < end) {  // reading leaves the line in its owner's cache
        if (const int64_t part = next++; part < end) body(part);
      }
    }
  });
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
