#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/base/parallel.h"
#include "cpu/kernels/table.h"

namespace sl::cpu {

// A counting sort by slot, which keeps a column's entries in their stored order. It writes where
// each column ends, counting from `first`.
void transpose_bucket(const Bucket& bucket, int32_t first, int32_t* ends, int32_t* rows,
                      void* values);

// A batch's entries, grouped by the high bits of their columns and otherwise in stored order.
// Work by column then takes a bucket at a time: it fits a core's cache, and no other thread writes
// to its columns. Time and memory follow the entries, however many features there are.
class Buckets {
 public:
  // Most buckets have fewer entries.
  static constexpr int64_t kUsualSize = 8192;

  // There are about `least` buckets, or more. Throws MalformedBatch.
  Buckets(const Rows& x, int threads, int64_t least = 1);

  int parts() const { return threads_; }
  int64_t entries() const { return entries_before_[count_]; }

  // No bucket has more distinct columns.
  int64_t most_columns() const;

  // The last bucket's may run past the features.
  Range columns_of(const Bucket& bucket) const {
    return {bucket.number << shift_, (bucket.number + 1) << shift_};
  }

  // Calls body(bucket, thread), which must not throw, as threads come free. Each finds the columns
  // of its own bucket, so they are in its cache, and `distinct_before` is 0.
  template <class Body>
  void for_each_as_threads_come_free(const Body& body) const {
    RoomForJobs<int32_t> slots(threads_, kUsualSize, entries());
    RoomForJobs<int32_t> columns(threads_, kUsualSize, entries());
    share_out(count_, threads_, [&](int64_t number, int64_t thread) {
      Bucket bucket = at(number);
      bucket.slots = slots.take(thread, bucket.size);
      bucket.columns = columns.take(thread, bucket.size);
      bucket.distinct = rank(bucket);
      body(bucket, thread);
    });
  }

 protected:
  Bucket at(int64_t number) const;  // without its columns
  int64_t rank(const Bucket& bucket) const;
  Range buckets_of_part(int64_t part) const;
  int64_t count() const { return count_; }

 private:
  void distribute(const Rows& x);

  int threads_;
  Type type_;
  int shift_;
  int64_t count_;
  Scratch<int32_t> entries_before_;
  Scratch<std::byte> entries_;
};

// Buckets whose columns are all found first, for work that must know how many there are.
class RankedBuckets : public Buckets {
 public:
  RankedBuckets(const Rows& x, int threads);

  // The number of distinct columns: in all, and in the bucket of a part that has most.
  int64_t distinct() const { return distinct_before_[count()]; }
  int64_t most_distinct(int64_t part) const;

  // Calls body(bucket, part), which must not throw. A part is one thread's run of buckets.
  template <class Body>
  void for_each(const Body& body) const {
    parallel_for(parts(), parts(), [&](int64_t part) {
      const Range own = buckets_of_part(part);
      for (int64_t number = own.begin; number < own.end; ++number) body(ranked(number), part);
    });
  }

 private:
  Bucket ranked(int64_t number) const;

  Scratch<int32_t> distinct_before_;
  Scratch<int32_t> slots_;
  Scratch<int32_t> columns_;
};

// Room for the transposes of a batch's buckets, of which each thread has one in hand.
class Transposes {
 public:
  Transposes(const Buckets& buckets, Type type);

  // It has no row ids, and lasts until the thread takes another.
  Transpose take(const Bucket& bucket, int64_t thread);

 private:
  PerThread<int32_t> offsets_;
  RoomForJobs<int32_t> rows_;
  RoomForJobs<std::byte> values_;
};

}  // namespace sl::cpu
