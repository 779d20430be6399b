#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <memory>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

// This file is never instrumented. Under the thread sanitizer it says which fiber runs, and that
// only barriers and the ends of a launch order two of them.
#ifdef WATCHES_FOR_RACES
#include <sanitizer/tsan_interface.h>
extern "C" void AnnotateIgnoreWritesBegin(const char*, int);
extern "C" void AnnotateIgnoreWritesEnd(const char*, int);
#define FOR_RACES(statement) statement
#else
#define FOR_RACES(statement)
#endif

namespace tensorarray::prelude {
float* shared_of_the_block;
}

namespace emulator {

const ThreadView* self;

namespace {

constexpr unsigned kWarp = 32;

// Teams take turns with at least so many fibers. A race shows only between two different ones.
#ifdef WATCHES_FOR_RACES
constexpr unsigned kFewestFibers = 1031;
#else
constexpr unsigned kFewestFibers = 0;
#endif

struct Fiber;
using Jump = void* [5];

struct Barrier {
  std::vector<Fiber*> waiting;
  // Two uses in a row must differ to the sanitizer, since a fiber may reach the second before
  // another has left the first.
  char uses[2];
  bool is_odd = false;
};

struct Block {
  std::vector<float> shared;
  std::vector<int64_t> exchanged;
  Barrier barrier;
  Barrier warps[kWarp];
};

struct Fiber {
  Fiber() {}  // Leaves the stack untouched.
  ThreadView view;
  Block* block = nullptr;  // Null once the kernel has returned.
  void* context;           // The sanitizer's.
  Jump resume;
  char stack[1 << 17];
};

// The sanitizer also sees into `new` and `memmove`, and would report this file's own lists.
struct Unwatched {
  Unwatched() { FOR_RACES(AnnotateIgnoreWritesBegin(__FILE__, __LINE__)); }
  ~Unwatched() { FOR_RACES(AnnotateIgnoreWritesEnd(__FILE__, __LINE__)); }
};

const Function* kernel;
void** arguments;
unsigned block_size;
std::deque<Fiber> fibers;
size_t next_fiber;
std::vector<Fiber*> ready;
Fiber* current;
Barrier* team_barrier;
Jump scheduler;
[[maybe_unused]] char launch_start, launch_end;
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
    FOR_RACES(__tsan_acquire(&launch_start));
    kernel->call(kernel->entry, arguments);
    FOR_RACES(__tsan_release(&launch_end));
    current->block = nullptr;
  }
}

[[gnu::noipa]] void add_fiber() {
  current = &fibers.emplace_back();
  FOR_RACES(current->context = __tsan_create_fiber(0));
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {current->stack, 0, sizeof(current->stack)};
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) {
    setcontext(&context);
  }
}

void release(std::vector<Fiber*>& waiting) {
  std::shuffle(waiting.begin(), waiting.end(), generator);
  ready.insert(ready.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

void wait(Barrier& barrier, unsigned count) {
  [[maybe_unused]] char* use = barrier.uses + barrier.is_odd;
  FOR_RACES(__tsan_release(use));
  {
    const Unwatched unwatched;
    barrier.waiting.push_back(current);
    if (barrier.waiting.size() == count) {
      barrier.is_odd = !barrier.is_odd;
      release(barrier.waiting);
    }
  }
  switch_fiber(current->resume, scheduler);
  FOR_RACES(__tsan_acquire(use));
}

void resume(Fiber* fiber) {
  current = fiber;
  self = &fiber->view;
  tensorarray::prelude::shared_of_the_block = fiber->block->shared.data();
  FOR_RACES(void* own = __tsan_get_current_fiber());
  FOR_RACES(__tsan_switch_to_fiber(fiber->context, __tsan_switch_to_fiber_no_sync));
  switch_fiber(scheduler, fiber->resume);
  FOR_RACES(__tsan_switch_to_fiber(own, __tsan_switch_to_fiber_no_sync));
}

void run_team(unsigned first_block, Grid grid) {
  std::vector<Block> blocks(kernel->team,
                            {std::vector<float>(grid.shared_bytes / sizeof(float), NAN),
                             std::vector<int64_t>(block_size)});
  const auto barrier = std::make_unique<Barrier>();
  team_barrier = barrier.get();
  std::vector<Fiber*> team;
  next_fiber = kFewestFibers ? next_fiber : 0;
  for (unsigned n = 0; n < kernel->team * block_size; ++n) {
    Fiber& fiber = fibers[next_fiber++ % fibers.size()];
    fiber.view = {{n % block_size}, {first_block + n / block_size}, {grid.blocks}};
    fiber.block = &blocks[n / block_size];
    team.push_back(&fiber);
  }
  for (release(barrier->waiting = team); !ready.empty();) {
    Fiber* fiber = ready.back();
    ready.pop_back();
    resume(fiber);
  }
  if (std::any_of(team.begin(), team.end(), [](Fiber* fiber) { return fiber->block; })) {
    fail("a thread waits at a barrier that others never reach");
    fibers.clear();
  }
}

}  // namespace

void wait_for_block() {
  wait(current->block->barrier, block_size);
}

void wait_for_team() {
  wait(*team_barrier, kernel->team * block_size);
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

const char* run(const Function& function, void** addresses, Grid grid) {
  const std::lock_guard lock(mutex);
  const Unwatched unwatched;
  ++launch_count;
  kernel = &function;
  arguments = addresses;
  block_size = grid.threads;
  failure = nullptr;
  generator.seed();
  while (fibers.size() < std::max(function.team * grid.threads, kFewestFibers)) {
    add_fiber();
  }
  std::vector<unsigned> teams;
  for (unsigned first = 0; first < grid.blocks; first += function.team) {
    if (first / function.team % grid.sampling == 0 || first + function.team == grid.blocks) {
      teams.push_back(first);
    }
  }
  std::shuffle(teams.begin(), teams.end(), generator);
  FOR_RACES(__tsan_release(&launch_start));
  for (size_t n = 0; n < teams.size() && !failure; ++n) {
    run_team(teams[n], grid);
  }
  FOR_RACES(__tsan_acquire(&launch_end));
  return failure;
}

void run_on_words(const Function& function, const int64_t* words, Grid grid) {
  std::vector<void*> addresses;
  for (unsigned n = 0; n < function.parameter_count; ++n) {
    addresses.push_back(const_cast<int64_t*>(words + n));
  }
  if (const char* cause = run(function, addresses.data(), grid)) {
    throw std::runtime_error(std::string("device-side assertion: ") + cause);
  }
}

extern "C" int launches_so_far() {
  return launch_count;
}

}  // namespace emulator
