#pragma once

// All that the C++ of loops/_compiler/targets/cpu.py includes.

#include "loop/runtime.h"
#include "prelude/cpu_values.h"

#define KERNEL extern "C"

namespace tensorarray::prelude {

using loop::Runtime;

template <class... Values>
[[gnu::cold, gnu::noinline, noreturn]] static void fail(Runtime* runtime, int64_t fault,
                                                        Values... seen) {
  const int64_t values[] = {seen...};
  runtime->fail(fault, values, sizeof...(seen));
  __builtin_unreachable();
}

// No code runs after `fail` here, since that throws.
INLINE bool has_failed(const Runtime*) {
  return false;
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

}  // namespace tensorarray::prelude
