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
  Index thread, block;
};

using Kernel = void (*)(const int64_t* words);

extern const ThreadView* self;

// Throws if an assertion fails.
void launch(Kernel entry, const int64_t* words, unsigned blocks, unsigned team, unsigned threads,
            unsigned shared_bytes);
void wait_for_block();
void wait_for_team();
int64_t exchange_in_warp(int64_t value, unsigned distance);
void fail(const char* cause);

}  // namespace emulator
