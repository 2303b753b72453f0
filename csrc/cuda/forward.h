#pragma once

#include "core/operations.h"
#include "cuda/context.h"

namespace sl::cuda {

// The forward product, with the extras that the weight gradient needs of it.
struct Product : Forward {
  const int32_t* rows_in_use = nullptr;  // on the device, if fewer than the batch has room for
  const uint32_t* out_rows = nullptr;    // where each row's result goes, if not to the same row
  bool pads = false;  // whether the rows not in use are filled with negative zeros
};

void run_forward(const Product& op, const Context& context);

}  // namespace sl::cuda
