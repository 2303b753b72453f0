#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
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

// Calls body(part, thread), which must not throw, for each part in [0, count). A thread takes its
// own share in order, since its cache may hold that from the last loop, and then helps the others.
template <class Body>
void share_out(int64_t count, int threads, const Body& body) {
  if (threads == 1 || count == 1) {
    for (int64_t part = 0; part < count; ++part) body(part, 0);
    return;
  }
  if (count == threads) return on_each_thread(threads, [&](int64_t own) { body(own, own); });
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
        if (const int64_t part = next++; part < end) body(part, thread);
      }
    }
  });
}

template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  share_out(count, threads, [&](int64_t part, int64_t /*thread*/) { body(part); });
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

// As parallel_all, for work that can be cut anywhere: body(stretch) takes some of [0, size), within
// one thread's even share. A share's stretches get smaller, so that a thread that helps with the
// last of them is done at about the same time as their owner.
template <class Body>
bool parallel_stretches(int64_t size, int64_t cache_lines, int threads, const Body& body) {
  constexpr double kLinesInTheLast = 1024;
  const double wanted = std::sqrt(static_cast<double>(cache_lines) / threads / kLinesInTheLast);
  const auto in_a_share = threads == 1 ? 1 : static_cast<int64_t>(std::clamp(wanted, 1.0, 16.0));
  return parallel_all(threads * in_a_share, threads, [&](int64_t part) {
    const Range share = even_part(size, part / in_a_share, threads);
    const auto before_the_last = [&](int64_t count) {
      return share.end - share.size() * count * count / (in_a_share * in_a_share);
    };
    const int64_t left = in_a_share - part % in_a_share;
    const Range stretch{before_the_last(left), before_the_last(left - 1)};
    return stretch.size() == 0 || body(stretch);
  });
}

}  // namespace sl::cpu
