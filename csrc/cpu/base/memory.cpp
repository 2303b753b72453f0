#include "cpu/base/memory.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <mutex>
#include <new>

#include "core/arithmetic.h"
#include "cpu/base/parallel.h"
#include "cpu/base/range.h"
#include "cpu/base/system.h"

namespace sl::cpu {
namespace {

constexpr int64_t kMapFrom = int64_t{256} << 10;
constexpr int64_t kMostKeptBytes = int64_t{128} << 20;
constexpr std::align_val_t kAlignment{kCacheLine};

// Batches vary in size, so sizes are rounded up, by a quarter at most, to make blocks reusable.
int64_t size_class(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 4);
  const int64_t unit = bytes > kMostKeptBytes ? kHugePage : step;
  return ceil_div(bytes, unit) * unit;
}

// Freed pages, newest first. Nobody waits for its lock, which a forked child may inherit held.
class Shelf {
 public:
  std::byte* take(int64_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return nullptr;
    const auto fits = [&](const Pages& pages) { return pages.bytes == bytes; };
    Pages* const found = std::find_if(kept_.data(), end(), fits);
    if (found == end()) return nullptr;
    std::rotate(found, found + 1, end());
    return remove_last().data;
  }

  bool keep(std::byte* data, int64_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || bytes > kMostKeptBytes / 2) return false;
    while (count_ == kept_.size() || total_ + bytes > kMostKeptBytes) {
      const Pages oldest = remove_last();
      unmap_pages(oldest.data, oldest.bytes);
    }
    std::copy_backward(kept_.data(), end(), end() + 1);
    kept_[0] = {data, bytes};
    ++count_;
    total_ += bytes;
    return true;
  }

 private:
  struct Pages {
    std::byte* data;
    int64_t bytes;
  };

  Pages* end() { return kept_.data() + count_; }

  Pages remove_last() {
    total_ -= kept_[--count_].bytes;
    return kept_[count_];
  }

  std::mutex mutex_;
  std::array<Pages, 32> kept_{};
  size_t count_ = 0;
  int64_t total_ = 0;
};

Shelf shelf;

}  // namespace

Block::Block(int64_t bytes) : memory_(nullptr, Release{0}), size_(bytes) {
  if (bytes < kMapFrom || !kMapsPages) {
    memory_.reset(static_cast<std::byte*>(operator new(bytes, kAlignment)));
    return;
  }
  const int64_t mapped = size_class(bytes);
  std::byte* reused = shelf.take(mapped);
  is_fresh_ = reused == nullptr;
  memory_ = {is_fresh_ ? map_pages(mapped) : reused, Release{mapped}};
}

void Block::Release::operator()(std::byte* data) const {
  if (mapped_bytes == 0) {
    operator delete(data, kAlignment);
  } else if (!shelf.keep(data, mapped_bytes)) {
    unmap_pages(data, mapped_bytes);
  }
}

void Block::fill_with_zeros(int threads) {
  std::byte* const start = memory_.get();
  threads = threads_for(size_ / kCacheLine, threads);
  parallel_for(threads, threads, [&](int64_t part) {
    if (is_fresh_) {
      // The system clears a page on its first use. Share that work, and start with a write: a read
      // would map the common page of zeros, and the write after it would fault again.
      const Range pages = even_part(ceil_div(size_, kHugePage), part, threads);
      for (int64_t page = pages.begin; page < pages.end; ++page) start[page * kHugePage] = {};
    } else {
      const Range bytes = even_part(size_, part, threads);
      std::memset(start + bytes.begin, 0, bytes.size());
    }
  });
}

}  // namespace sl::cpu
