#pragma once

// All that a saved model needs besides its kernels and its weights. It has one thread, and no
// exceptions.

#ifdef __FAST_MATH__
#error "Build this file without -ffast-math, under which its exp and tanh would be wrong."
#endif
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The weights in this file are little-endian."
#endif

// Generated code is written for any sizes. For the ones at hand, parts of it go unused or cannot be
// reached, and a compiler would warn of those.
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wunused-but-set-parameter"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#endif

#include "prelude/cpu_values.h"

#define KERNEL static

namespace tensorarray::prelude {

// As in loops/_freeze/saving/source.py.
enum Error { kNone, kBadSize, kNoWorkspace, kFirstFault };

struct Runtime {
  int error = kNone;
};

template <class... Values>
INLINE void fail(Runtime* runtime, int fault, Values...) {
  runtime->error = kFirstFault + fault;
}

INLINE bool has_failed(const Runtime* runtime) {
  return runtime->error != kNone;
}

struct Poller {
  explicit Poller(Runtime*) {}
  void count(int64_t) {}
};

template <class Work>
INLINE void in_parallel(Runtime*, int64_t count, int64_t, const Work& work) {
  work(0, count);
}

// Up to here, a size in bytes is exact as a double, and fits a pointer.
constexpr double kMostBytes = sizeof(void*) < 8 ? 0x1p31 - 1 : 0x1p48;

// Hands out the caller's memory in aligned parts.
class Workspace {
 public:
  explicit Workspace(void* memory) : next_(static_cast<char*>(memory)) {}

  void* take(int64_t bytes) {
    char* const start = next_ + -reinterpret_cast<uintptr_t>(next_) % 64;
    next_ = start + bytes;
    return start;
  }

  // The input itself, or a copy if a result will overwrite it.
  const void* keep(const void* input, int64_t bytes, bool is_overwritten) {
    return is_overwritten && bytes > 0 ? __builtin_memcpy(take(bytes), input, bytes) : input;
  }

 private:
  char* next_;
};

// After a failed check, state that is updated in place is as it was.
INLINE void put_back(const void* input, const void* kept, int64_t bytes) {
  if (kept != input) {
    __builtin_memcpy(const_cast<void*>(input), kept, bytes);
  }
}

INLINE int64_t word(const void* address) {
  return reinterpret_cast<intptr_t>(address);
}

}  // namespace tensorarray::prelude
