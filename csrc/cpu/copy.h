// Threads share a copy as the next kernel shares its work, so each finds its part in its own cache.
#pragma once

#include "core/views.h"
#include "cpu/context.h"

namespace sl::cpu {

int threads_for_copy(int64_t bytes, const Context& context);

void copy(const Matrix& source, void* target, const Context& context);

// The arrays of `target` have the types and sizes of the source's. Throws MalformedBatch.
void copy_and_validate(const Batch& source, const Batch& target, const Context& context);

}  // namespace sl::cpu
