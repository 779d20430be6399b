#pragma once

// Runs a kernel's threads as fibers, each until it meets a barrier. The order is unkind, so that a
// missing barrier gives a wrong value: a block gets as far ahead of its team as it can, and teams
// run one after the other.

#include <stdint.h>

namespace emulator {

struct Index {
  unsigned x;
};

struct ThreadView {
  Index thread, block, grid;
};

// What a compiler records of a kernel.
struct Function {
  void (*entry)();
  void (*call)(void (*entry)(), void** arguments);
  unsigned parameter_count;
  unsigned parameter_bytes;
  unsigned team;
  unsigned most_threads;
};

struct Grid {
  unsigned blocks, threads, shared_bytes;
  unsigned sampling = 1;  // Only one team in so many runs, and the last.
};

template <typename... Parameters>
Function describe(void (*kernel)(Parameters...), unsigned team = 1, unsigned most_threads = 1024) {
  struct Call {
    Call(void (*entry)(), Parameters... arguments) {
      reinterpret_cast<void (*)(Parameters...)>(entry)(arguments...);
    }
  };
  const auto call = [](void (*entry)(), void** arguments) {
    Call{entry, *static_cast<Parameters*>(*arguments++)...};  // Braces evaluate in order.
  };
  return {reinterpret_cast<void (*)()>(kernel), call, sizeof...(Parameters),
          (0 + ... + sizeof(Parameters)),       team, most_threads};
}

extern const ThreadView* self;

// Returns the assertion that failed, or null.
const char* run(const Function& function, void** arguments, Grid grid);
// For a kernel that stands in as host code. Throws if an assertion fails.
void run_on_words(const Function& function, const int64_t* words, Grid grid);

void wait_for_block();
void wait_for_team();
int64_t exchange_in_warp(int64_t value, unsigned distance);
void fail(const char* cause);

}  // namespace emulator
