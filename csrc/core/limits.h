#pragma once

#include <cstdint>

namespace sl {

// The most features, rows and stored entries in one batch. Each fits an int32_t; a position in a
// weight does not, and is always computed in 64 bits.
inline constexpr int64_t kMaxExtent = INT32_MAX;

}  // namespace sl
