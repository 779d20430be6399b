#pragma once

// All that the C++ of loops/_compiler/targets/cpu.py includes.

// Each of these builds on those before it.
// clang-format off
#include "loop/runtime.h"
#include "prelude/vectors.h"
#include "prelude/operators.h"
#include "prelude/complex.h"
#include "prelude/math.h"
#include "prelude/matmul.h"
#include "prelude/linalg.h"
#include "prelude/sequences.h"
// clang-format on

#ifdef __clang__
#define NOT_OPTIMIZED __attribute__((optnone))
#else
#define NOT_OPTIMIZED __attribute__((optimize("O0")))
#endif

namespace tensorarray::prelude {

using loop::Runtime;

template <class... Values>
[[gnu::cold, gnu::noinline, noreturn]] static void fail(Runtime* runtime, int64_t fault,
                                                        Values... seen) {
  const int64_t values[] = {seen...};
  runtime->fail(fault, values, sizeof...(seen));
  __builtin_unreachable();
}

// Only sums and products of complex numbers are ever taken.
template <class V, class Function>
INLINE Complex<Element<V>> combine_lanes(Complex<V> z, Function function) {
  if constexpr (kLanes<V> == 1) {
    return z;
  } else {
    const auto real = bits_as<Halves<V>>(z.real), imag = bits_as<Halves<V>>(z.imag);
    return combine_lanes(function(pair(real.low, imag.low), pair(real.high, imag.high)), function);
  }
}

// Lets Ctrl-C in about once for each millisecond of work, which is counted in elements.
class Poller {
 public:
  explicit Poller(Runtime* runtime) : runtime_(runtime) {}

  [[gnu::always_inline]] void count(int64_t work) {
    if (__builtin_expect((left_ -= work) < 0, false)) {
      runtime_->poll(runtime_);
      left_ = kWorkBetweenPolls;
    }
  }

 private:
  static constexpr int64_t kWorkBetweenPolls = 1 << 21;

  Runtime* runtime_;
  int64_t left_ = kWorkBetweenPolls;
};

// Calls `work(begin, end)` on torch's threads, if each gets at least `grain` of the `count`.
template <class Work>
INLINE void in_parallel(Runtime* runtime, int64_t count, int64_t grain, const Work& work) {
  if (runtime->threads == 1 || count < 2 * grain) {
    return work(0, count);
  }
  const auto part = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Work*>(context))(begin, end);
  };
  runtime->in_parallel(count, grain, part, &work);
}

// The address is computed as a number, since it may lie outside the buffer.
INLINE void prefetch(const void* near, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(near) + bytes));
}

}  // namespace tensorarray::prelude
