#pragma once

// Runs a kernel's threads as fibers, each until it meets a barrier. The order is unkind, so that a
// missing barrier gives a wrong value: a block gets as far ahead of its team as it can, and teams
// run one after the other.

namespace emulator {

struct Index {
  unsigned x, y;
};

struct ThreadView {
  Index thread, block, grid;
  float* shared;
};

extern const ThreadView* self;

void wait_for_block();
void wait_for_team();
float exchange_in_warp(float value, unsigned distance);
void fail(const char* cause);

}  // namespace emulator
