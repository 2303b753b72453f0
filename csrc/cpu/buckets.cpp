#include "cpu/buckets.h"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.h"

namespace sl::cpu {
namespace {

int64_t entry_bytes(Type type) {
  return with_real_type(type, []<class T>(T) -> int64_t { return sizeof(Entry<T>); });
}

// As the kernel `rank`, for a bucket whose bitmap would be mostly empty.
template <class T>
int64_t rank_by_sorting(const Bucket& bucket) {
  const auto* entries = static_cast<const Entry<T>*>(bucket.entries);
  int32_t* const columns = bucket.columns;
  for (int64_t k = 0; k < bucket.size; ++k) columns[k] = entries[k].column;
  std::sort(columns, columns + bucket.size);
  int32_t* const end = std::unique(columns, columns + bucket.size);
  for (int64_t k = 0; k < bucket.size; ++k) {
    bucket.slots[k] =
        static_cast<int32_t>(std::lower_bound(columns, end, entries[k].column) - columns);
  }
  return end - columns;
}

}  // namespace

void transpose_bucket(const Bucket& bucket, int32_t first, int32_t* ends, int32_t* rows,
                      void* values) {
  std::fill_n(ends, bucket.distinct, 0);
  for (int64_t k = 0; k < bucket.size; ++k) ++ends[bucket.slots[k]];
  std::exclusive_scan(ends, ends + bucket.distinct, ends, first);
  with_real_type(bucket.type, [&]<class T>(T) {
    const auto* entries = static_cast<const Entry<T>*>(bucket.entries);
    for (int64_t k = 0, size = bucket.size; k < size; ++k) {
      const int32_t place = ends[bucket.slots[k]]++;
      rows[place] = entries[k].row;
      static_cast<T*>(values)[place] = entries[k].value;
    }
  });
}

Buckets::Buckets(const Rows& x, int threads, int64_t least)
    : threads_(threads),
      type_(x.values.type),
      shift_(plan_bucket_shift(x, least)),
      count_(ceil_div(x.features, int64_t{1} << shift_)),
      entries_before_(count_ + 1),
      entries_(x.nnz() * entry_bytes(type_)) {
  distribute(x);
}

Bucket Buckets::at(int64_t number) const {
  Bucket bucket{};
  bucket.number = number;
  bucket.type = type_;
  bucket.entries_before = entries_before_[number];
  bucket.entries = entries_.data() + bucket.entries_before * entry_bytes(type_);
  bucket.size = entries_before_[number + 1] - bucket.entries_before;
  return bucket;
}

// A counting sort. Each thread counts its entries by bucket, the counts become that thread's room
// within each bucket, and it then moves its entries there.
void Buckets::distribute(const Rows& x) {
  const int64_t stride = count_ + kCacheLine;  // keeps two threads' rooms off one line
  const int threads = threads_for(x.nnz(), threads_);
  const Scratch<Room> rooms(threads * stride);
  const auto each_part = [&](auto kernel) {
    const auto run = [&](int64_t part) {
      const Distribution plan{x, shift_, rooms.data() + part * stride, entries_.data()};
      return kernel(plan, even_part(x.nnz(), part, threads));
    };
    if (!parallel_all(threads, threads, run)) throw MalformedBatch();
  };

  std::fill_n(rooms.data(), threads * stride, Room{});
  each_part(kernels().count_by_bucket);
  int32_t total = 0;
  for (int64_t bucket = 0; bucket < count_; ++bucket) {
    entries_before_[bucket] = total;
    for (int64_t part = 0; part < threads; ++part) {
      Room& room = rooms[part * stride + bucket];
      room = {total, total + room.end};
      total = room.end;
    }
  }
  entries_before_[count_] = total;
  each_part(kernels().move_to_buckets);
}

int64_t Buckets::rank(const Bucket& bucket) const {
  if (ranks_with_bitmap(shift_, bucket.size)) return kernels().rank(bucket, shift_);
  return with_real_type(type_, [&]<class T>(T) { return rank_by_sorting<T>(bucket); });
}

int64_t Buckets::most_columns() const {
  int64_t most = 1;
  for (int64_t number = 0; number < count_; ++number)
    most = std::max<int64_t>(most, entries_before_[number + 1] - entries_before_[number]);
  return std::min(most, int64_t{1} << shift_);
}

Range Buckets::buckets_of_part(int64_t part) const {
  const Rows by_bucket{
      entries_before_.data(), count_, {nullptr, Type::kInt32, entries_before_[count_]}, {}, 0};
  return rows_of_part(by_bucket, part, threads_);
}

RankedBuckets::RankedBuckets(const Rows& x, int threads)
    : Buckets(x, threads), distinct_before_(count() + 1), slots_(x.nnz()), columns_(x.nnz()) {
  std::fill_n(distinct_before_.data(), count() + 1, 0);
  const Scratch<int64_t> counts(count());
  const auto find = [&](const Bucket& bucket, int64_t /*part*/) {
    counts[bucket.number] = rank(bucket);
  };
  if (threads_for(x.nnz(), threads) > 1) {
    for_each(find);
  } else {
    for (int64_t bucket = 0; bucket < count(); ++bucket) find(ranked(bucket), 0);
  }
  for (int64_t bucket = 0; bucket < count(); ++bucket) {
    distinct_before_[bucket + 1] = distinct_before_[bucket] + static_cast<int32_t>(counts[bucket]);
  }
}

Bucket RankedBuckets::ranked(int64_t number) const {
  Bucket bucket = at(number);
  bucket.slots = slots_.data() + bucket.entries_before;
  bucket.columns = columns_.data() + bucket.entries_before;
  bucket.distinct_before = distinct_before_[number];
  bucket.distinct = distinct_before_[number + 1] - bucket.distinct_before;
  return bucket;
}

int64_t RankedBuckets::most_distinct(int64_t part) const {
  const Range own = buckets_of_part(part);
  int32_t most = 0;
  for (int64_t number = own.begin; number < own.end; ++number) {
    most = std::max(most, distinct_before_[number + 1] - distinct_before_[number]);
  }
  return most;
}

Transposes::Transposes(const Buckets& buckets, Type type)
    : offsets_(buckets.parts(), buckets.most_columns() + 1),
      rows_(buckets.parts(), Buckets::kUsualSize, buckets.entries()),
      values_(buckets.parts(), Buckets::kUsualSize * size_of(type),
              buckets.entries() * size_of(type)) {}

Transpose Transposes::take(const Bucket& bucket, int64_t thread) {
  const Transpose out{nullptr, offsets_[thread], rows_.take(thread, bucket.size),
                      values_.take(thread, bucket.size * size_of(bucket.type))};
  out.offsets[0] = 0;
  transpose_bucket(bucket, 0, out.offsets + 1, out.rows, out.values);
  return out;
}

}  // namespace sl::cpu
