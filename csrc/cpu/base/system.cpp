#include "cpu/base/system.h"

#include <new>

#ifdef SL_X86
#include <xmmintrin.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace sl::cpu {

#ifdef SL_X86
FlushDenormals::FlushDenormals(bool wanted)
    : saved_(_mm_getcsr()), own_(wanted ? saved_ | _MM_FLUSH_ZERO_ON : saved_) {
  if (own_ != saved_) _mm_setcsr(own_);
}
FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_); }

KeepDenormals::KeepDenormals(const FlushDenormals& flush) : flush_(flush) {
  if (flush_.own_ != flush_.saved_) _mm_setcsr(flush_.saved_);
}
KeepDenormals::~KeepDenormals() {
  if (flush_.own_ != flush_.saved_) _mm_setcsr(flush_.own_);
}
#else
FlushDenormals::FlushDenormals(bool /*wanted*/) {}
FlushDenormals::~FlushDenormals() = default;
KeepDenormals::KeepDenormals(const FlushDenormals& flush) : flush_(flush) {}
KeepDenormals::~KeepDenormals() = default;
#endif

int64_t core_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return int64_t{1} << 20;
}

#ifdef __linux__

namespace {

int64_t bytes_to_huge_page(const void* address) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % kHugePage);
}

}  // namespace

void advise_huge_pages(void* data, int64_t bytes) {
  const int64_t skipped = bytes_to_huge_page(data);
  const int64_t pages = (bytes - skipped) / kHugePage;
  if (pages > 0) madvise(static_cast<std::byte*>(data) + skipped, pages * kHugePage, MADV_HUGEPAGE);
}

std::byte* map_pages(int64_t bytes) {
  void* mapping =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  // Keep the part that starts on a huge page.
  const int64_t skipped = bytes_to_huge_page(mapping);
  std::byte* data = static_cast<std::byte*>(mapping) + skipped;
  if (skipped > 0) munmap(mapping, skipped);
  munmap(data + bytes, kHugePage - skipped);
  advise_huge_pages(data, bytes);
  return data;
}

void unmap_pages(std::byte* data, int64_t bytes) { munmap(data, bytes); }

bool offer_pages(std::byte* data, int64_t bytes) { return madvise(data, bytes, MADV_FREE) == 0; }

#else

void advise_huge_pages(void* /*data*/, int64_t /*bytes*/) {}
std::byte* map_pages(int64_t /*bytes*/) { throw std::bad_alloc(); }
void unmap_pages(std::byte* /*data*/, int64_t /*bytes*/) {}
bool offer_pages(std::byte* /*data*/, int64_t /*bytes*/) { return false; }

#endif

}  // namespace sl::cpu
