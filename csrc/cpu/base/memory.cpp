#include "cpu/base/memory.h"

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>
#include <mutex>
#include <new>

#include "core/arithmetic.h"
#include "cpu/base/system.h"

namespace sl::cpu {
namespace {

constexpr int64_t kMapFrom = int64_t{256} << 10;
constexpr std::align_val_t kAlignment{kCacheLine};

// Batches vary in size, so sizes are rounded up, by a quarter at most, to make blocks reusable.
int64_t size_class(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 4);
  const int64_t unit = bytes > 2 * kLargeBlockBytes ? kHugePage : step;
  return ceil_div(bytes, unit) * unit;
}

// Freed pages, newest first. Nobody waits for its lock, which a forked child may inherit held.
class Shelf {
 public:
  explicit constexpr Shelf(int64_t most_bytes) noexcept : most_bytes_(most_bytes) {}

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
    if (!lock || bytes > most_bytes_) return false;
    while (count_ == kept_.size() || total_ + bytes > most_bytes_) unmap_oldest();
    std::copy_backward(kept_.data(), end(), end() + 1);
    kept_[0] = {data, bytes};
    ++count_;
    total_ += bytes;
    return true;
  }

  void clear() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    while (lock && count_ > 0) unmap_oldest();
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

  void unmap_oldest() {
    const Pages oldest = remove_last();
    unmap_pages(oldest.data, oldest.bytes);
  }

  int64_t most_bytes_;
  std::mutex mutex_;
  std::array<Pages, 32> kept_{};
  size_t count_ = 0;
  int64_t total_ = 0;
};

Shelf small_blocks(2 * kLargeBlockBytes);
// The system may take these back. All go when another size is needed, so they do not pile up.
Shelf large_blocks(int64_t{1} << 30);

Shelf& shelf_for(int64_t bytes) { return bytes > kLargeBlockBytes ? large_blocks : small_blocks; }

}  // namespace

Block::Block(int64_t bytes) : memory_(nullptr, Release{0, 0}) {
#ifndef SL_ADDRESS_SANITIZER  // it would not see an overrun there
  if (bytes + kCacheLine <= std::ssize(own_)) return;
#endif
  if (!kMapsPages) {
    memory_.reset(static_cast<std::byte*>(operator new(bytes, kAlignment)));
    return;
  }
  if (bytes < kMapFrom) {  // older glibc has no cache of freed blocks for aligned requests
    auto* const start = static_cast<std::byte*>(operator new(bytes + kCacheLine));
    const int64_t skipped = bytes_to_a_line(start);
    memory_ = {start + skipped, Release{0, skipped}};
    return;
  }
  const int64_t mapped = size_class(bytes);
  std::byte* reused = shelf_for(mapped).take(mapped);
  if (reused == nullptr && mapped > kLargeBlockBytes) large_blocks.clear();
  memory_ = {reused != nullptr ? reused : map_pages(mapped), Release{mapped, 0}};
}

void Block::Release::operator()(std::byte* data) const {
  if (!kMapsPages) return operator delete(data, kAlignment);
  if (mapped_bytes == 0) return operator delete(data - skipped_bytes);
  const bool may_keep = mapped_bytes <= kLargeBlockBytes || offer_pages(data, mapped_bytes);
  if (!may_keep || !shelf_for(mapped_bytes).keep(data, mapped_bytes))
    unmap_pages(data, mapped_bytes);
}

}  // namespace sl::cpu
