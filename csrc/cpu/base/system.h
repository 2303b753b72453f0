// What the CPU back end needs from the operating system.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/compiler.h"

namespace sl::cpu {

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kHugePage = int64_t{2} << 20;

// The size of one core's level 2 cache.
int64_t core_cache_bytes();

// Asks for huge pages, which spare a large buffer most of its page faults and TLB misses.
// Call it before the first write.
void advise_huge_pages(void* data, int64_t bytes);

// AddressSanitizer sees overruns only on the heap.
#if defined(__linux__) && !defined(SL_ADDRESS_SANITIZER)
inline constexpr bool kMapsPages = true;
#else
inline constexpr bool kMapsPages = false;
#endif

// New pages of zeros, huge where they can be, if kMapsPages. Throws std::bad_alloc.
std::byte* map_pages(int64_t bytes);
void unmap_pages(std::byte* data, int64_t bytes);

// Lets the system take the pages back whenever it wants them, until they are next written.
bool offer_pages(std::byte* data, int64_t bytes);

// While it lives, this thread's results underflow to zero. Moments that decay would otherwise turn
// denormal and stay so, and x86 processors are slow on those.
class FlushDenormals {
 public:
  explicit FlushDenormals(bool wanted);
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  friend class KeepDenormals;
  [[maybe_unused]] unsigned saved_ = 0;
  [[maybe_unused]] unsigned own_ = 0;
};

// Suspends that for as long as it lives.
class KeepDenormals {
 public:
  explicit KeepDenormals(const FlushDenormals& flush);
  ~KeepDenormals();
  KeepDenormals(const KeepDenormals&) = delete;
  KeepDenormals& operator=(const KeepDenormals&) = delete;

 private:
  [[maybe_unused]] const FlushDenormals& flush_;
};

}  // namespace sl::cpu
