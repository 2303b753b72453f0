#include "queue.h"

#include <cstdint>
#include <utility>
#include <vector>

namespace emulator {
namespace {

int64_t launches = 0;
bool is_recording = false;
std::vector<std::function<void()>> recorded;

}  // namespace

void submit(std::function<void()> work) {
  ++launches;
  work();
  if (is_recording) recorded.push_back(std::move(work));
}

// Python calls these through ctypes, so that the shipped bindings need not know of them.
#pragma GCC visibility push(default)
extern "C" {
int64_t emulator_launches() { return launches; }
void emulator_set_recording(bool on) { is_recording = on; }
int64_t emulator_recorded() { return static_cast<int64_t>(recorded.size()); }
void emulator_replay(int number) { recorded.at(number)(); }
}
#pragma GCC visibility pop

}  // namespace emulator
