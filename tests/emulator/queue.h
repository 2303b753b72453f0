// The emulator's one stream. It counts launches, and can keep them to run again as a graph does.
#pragma once

#include <functional>

namespace emulator {

// Runs one launch. `work` must hold its arguments by value, since a replay runs it again.
void submit(std::function<void()> work);

}  // namespace emulator
