#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "array/interpreter.h"

namespace tensorarray {

// A mutex for code that can run Python while it is held: a tensor subclass, a finalizer.
class Mutex {
 public:
  void lock() {
    if (!mutex_.try_lock()) {
      interpreter.load()->wait_for(mutex_);
    }
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }

  void unlock() {
    owner_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }

  bool held_by_this_thread() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

 private:
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_{};
};

}  // namespace tensorarray
