// What host code needs from the CUDA runtime and CUB. With launch.cuh, this is all that the
// emulator in the tests replaces.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/compiler.h"

namespace sl::cuda {

struct Stream {
  void* handle;
};

// Whether "device" memory is really the host's.
extern const bool kIsEmulated;

// Makes the device current, or throws and says why it cannot be used.
void use_device(int index);

// A number for the capture that the stream is in, which no other capture has.
uint64_t capture_id(Stream stream);

// The CUDA version and architectures of this build.
std::string build_description();

// Says that no kernel may touch these bytes. Only a sanitizer takes note.
void forbid(void* data, int64_t bytes);

template <class T>
struct DoubleBuffer {
  T* current;
  T* spare;
};

// As in CUB, a call with null `data` only sets `bytes`.
struct Temporary {
  void* data = nullptr;
  size_t bytes = 0;
};

// A stable sort by the low `bits` of the keys. It may swap each pair of buffers.
void sort_pairs(Temporary& temporary, DoubleBuffer<uint32_t>& keys, DoubleBuffer<uint64_t>& items,
                int32_t size, int bits, Stream stream);

// Whether a run of equal keys, other than the sentinel's, ends just before a position.
struct EndsRun {
  const uint32_t* keys;
  uint32_t size;
  uint32_t sentinel;

  SL_INLINE bool operator()(uint32_t end) const {
    return keys[end - 1] != sentinel && (end == size || keys[end] != keys[end - 1]);
  }
};

// Lists and counts the positions from 1 to `ends_run.size` at which it holds.
void select_run_ends(Temporary& temporary, EndsRun ends_run, uint32_t* ends, int32_t* count,
                     Stream stream);

}  // namespace sl::cuda
