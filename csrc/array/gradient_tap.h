#pragma once

#include "array/tensor_array.h"

namespace tensorarray {

// Carries the gradients of an array's reads into one of its gradient arrays.
//
// Hooks in the autograd graph own the tap. It holds its target weakly: a gradient array that
// nobody else holds cannot be read, and one that holds part of the graph would form a cycle.
class GradientTap : public std::enable_shared_from_this<GradientTap> {
 public:
  void send_to(const TensorArray::Handle& target);
  TensorArray::Handle target();

  // Returns the tensor to hand out: the element itself may have uses that are not this read.
  at::Tensor watch_element(const at::Tensor& element, int64_t slot);
  void watch_stacked(const at::Tensor& result, at::IntArrayRef slots, int64_t dim);
  void watch_concatenated(const at::Tensor& result, at::IntArrayRef lengths);
  void watch_unlocated(const at::Tensor& result, const Selection& selection);

 private:
  struct Pieces {
    std::vector<int64_t> slots;
    std::vector<at::Tensor> gradients;
  };
  void watch(const at::Tensor& result, std::function<Pieces(const at::Tensor&)> divide);

  std::mutex mutex_;
  c10::weak_intrusive_ptr<TensorArray> target_{TensorArray::Handle()};
};

}  // namespace tensorarray
