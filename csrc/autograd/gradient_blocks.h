#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "array/lock.h"

namespace tensorarray {

// The gradient blocks of one contiguous array: one for each backward pass that is under way, so
// that repeated, nested and concurrent passes do not mix.
class GradientBlocks {
 public:
  // Makes later passes' blocks as large as `values`.
  void fit(const at::Tensor& values);

  // Runs `use` on the current pass's block, after all earlier uses on any stream. If no read has
  // made the block yet, and `create` is false, does nothing.
  void with_block(bool create, const std::function<void(const at::Tensor&)>& use);

 private:
  struct Pass {
    at::Tensor block;
    std::optional<c10::Stream> last_stream;
  };

  static void follow_last_stream(Pass& pass);

  Mutex mutex_;
  at::DimVector shape_;
  at::TensorOptions options_;
  std::unordered_map<int, std::weak_ptr<Pass>> passes_;
};

}  // namespace tensorarray
