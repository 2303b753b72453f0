// Memory for gradients and scratch space. malloc returns large blocks to the system at moments that
// are hard to foresee, and faulting one back in can cost more than the kernel that fills it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/arithmetic.h"
#include "cpu/base/system.h"

namespace sl::cpu {

// Freed blocks above this size are kept only until another such size is needed.
inline constexpr int64_t kLargeBlockBytes = int64_t{64} << 20;

// Uninitialised bytes, aligned to a cache line. Large blocks are kept for reuse, up to a limit.
class Block {
 public:
  explicit Block(int64_t bytes);  // throws std::bad_alloc
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  void* data() const { return memory_ ? memory_.get() : own_ + bytes_to_a_line(own_); }

 private:
  struct Release {
    int64_t mapped_bytes;   // 0 for memory from the heap
    int64_t skipped_bytes;  // to align that
    void operator()(std::byte* data) const;
  };

  static int64_t bytes_to_a_line(const std::byte* start) {
    return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kCacheLine);
  }

  std::unique_ptr<std::byte, Release> memory_;
  mutable std::byte own_[704];  // a small step takes twenty blocks, and most fit in here
};

template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t size) : block_(size * static_cast<int64_t>(sizeof(T))) {}
  T* data() const { return static_cast<T*>(block_.data()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  Block block_;
};

// Space for each thread, on cache lines of its own.
template <class T>
class PerThread {
 public:
  PerThread(int64_t threads, int64_t size)
      : stride_(ceil_div(size + 1, kCacheLine) * kCacheLine), all_(threads * stride_) {}
  T* operator[](int64_t thread) const { return all_.data() + thread * stride_; }

 private:
  int64_t stride_;
  Scratch<T> all_;
};

// Room for jobs of uneven sizes that add up to at most `total`. A thread uses its own, which stays
// in its cache, for all that fit there.
template <class T>
class RoomForJobs {
 public:
  RoomForJobs(int64_t threads, int64_t usual, int64_t total)
      : usual_(std::min(usual, total)),
        total_(total),
        own_(threads, usual_),
        shared_(usual < total ? total : 0) {}

  // Null if the sizes do not add up.
  T* take(int64_t thread, int64_t size) {
    if (size <= usual_) return own_[thread];
    const int64_t first = taken_.fetch_add(size);
    return first + size <= total_ ? shared_.data() + first : nullptr;
  }

 private:
  int64_t usual_;
  int64_t total_;
  PerThread<T> own_;
  Scratch<T> shared_;
  std::atomic<int64_t> taken_{0};
};

}  // namespace sl::cpu
