#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <mutex>

namespace tensorarray {

// What this library needs from Python, which it does not link. The binding installs its own.
struct Interpreter {
  // The thread that holds `mutex` may need the GIL, so a waiter has to give the GIL up.
  void (*wait_for)(std::mutex& mutex);
  // torch.set_default_device lives in Python.
  c10::Device (*default_device)();
};

extern std::atomic<const Interpreter*> interpreter;

}  // namespace tensorarray
