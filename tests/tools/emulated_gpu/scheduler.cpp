#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace tensorarray::prelude {
float* shared_of_the_block;
}

namespace emulator {

const ThreadView* self;

namespace {

constexpr unsigned kWarp = 32;

struct Fiber;
using Barrier = std::vector<Fiber*>;  // Those that wait at it.
using Jump = void* [5];

struct Block {
  std::vector<float> shared;
  std::vector<int64_t> exchanged;
  Barrier barrier;
  Barrier warps[kWarp];
};

struct Fiber {
  Fiber() {}  // Leaves the stack untouched.
  ThreadView view;
  Block* block;  // Null once the kernel has returned.
  Jump resume;
  char stack[1 << 16];
};

Kernel kernel;
const int64_t* arguments;
unsigned block_size, team_size;
std::deque<Fiber> fibers;
std::vector<Fiber*> ready;
Fiber* current;
Barrier team_barrier;
Jump scheduler;
std::minstd_rand generator;
const char* failure;
std::mutex mutex;
int launch_count;

// Not swapcontext, whose system call would take most of the time.
[[gnu::noipa]] void jump(Jump to) {
  __builtin_longjmp(to, 1);
}

[[gnu::noipa]] void switch_fiber(Jump from, Jump to) {
  if (!__builtin_setjmp(from)) {
    jump(to);
  }
}

void serve() {
  while (true) {
    switch_fiber(current->resume, scheduler);
    kernel(arguments);
    current->block = nullptr;
  }
}

[[gnu::noipa]] void add_fiber() {
  current = &fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {current->stack, 0, sizeof(current->stack)};
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) {
    setcontext(&context);
  }
}

void release(Barrier& barrier) {
  std::shuffle(barrier.begin(), barrier.end(), generator);
  ready.insert(ready.end(), barrier.begin(), barrier.end());
  barrier.clear();
}

void wait(Barrier& barrier, unsigned count) {
  barrier.push_back(current);
  if (barrier.size() == count) {
    release(barrier);
  }
  switch_fiber(current->resume, scheduler);
}

void run_team(unsigned first_block, unsigned shared_bytes) {
  std::vector<Block> blocks(team_size, {std::vector<float>(shared_bytes / sizeof(float), NAN),
                                        std::vector<int64_t>(block_size)});
  const unsigned count = team_size * block_size;
  team_barrier.clear();
  for (unsigned n = 0; n < count; ++n) {
    Block& block = blocks[n / block_size];
    fibers[n].view = {{n % block_size}, {first_block + n / block_size}};
    fibers[n].block = &block;
    team_barrier.push_back(&fibers[n]);
  }
  for (release(team_barrier); !ready.empty();) {
    current = ready.back();
    self = &current->view;
    tensorarray::prelude::shared_of_the_block = current->block->shared.data();
    ready.pop_back();
    switch_fiber(scheduler, current->resume);
  }
  if (std::any_of(fibers.begin(), fibers.begin() + count, [](Fiber& f) { return f.block; })) {
    fail("a thread waits at a barrier that others never reach");
    fibers.clear();
  }
}

}  // namespace

void wait_for_block() {
  wait(current->block->barrier, block_size);
}

void wait_for_team() {
  wait(team_barrier, team_size * block_size);
}

int64_t exchange_in_warp(int64_t value, unsigned distance) {
  Block& block = *current->block;
  const unsigned thread = self->thread.x;
  block.exchanged[thread] = value;
  wait(block.warps[thread / kWarp], kWarp);
  value = block.exchanged[thread ^ distance];
  wait(block.warps[thread / kWarp], kWarp);
  return value;
}

void fail(const char* cause) {
  failure = failure ? failure : cause;
}

void launch(Kernel entry, const int64_t* words, unsigned blocks, unsigned team, unsigned threads,
            unsigned shared_bytes) {
  const std::lock_guard lock(mutex);
  ++launch_count;
  kernel = entry;
  arguments = words;
  team_size = team;
  block_size = threads;
  failure = nullptr;
  generator.seed();
  while (fibers.size() < team * threads) {
    add_fiber();
  }
  std::vector<unsigned> teams;
  for (unsigned first = 0; first < blocks; first += team) {
    teams.push_back(first);
  }
  std::shuffle(teams.begin(), teams.end(), generator);
  for (size_t n = 0; n < teams.size() && !failure; ++n) {
    run_team(teams[n], shared_bytes);
  }
  if (failure) {
    throw std::runtime_error(std::string("device-side assertion: ") + failure);
  }
}

extern "C" int launches_so_far() {
  return launch_count;
}

}  // namespace emulator
