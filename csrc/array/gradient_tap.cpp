#include "array/gradient_tap.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>

#include "array/arguments.h"
#include "kernels/transfer.h"

namespace tensorarray {
namespace {

// Sees the gradient of a node's only result, if it has one.
class GradientObserver final : public torch::autograd::FunctionPreHook {
 public:
  explicit GradientObserver(std::function<void(const at::Tensor&)> observe)
      : observe_(std::move(observe)) {}

  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
    if (gradients.at(0).defined()) {
      observe_(gradients[0]);
    }
    return gradients;
  }

 private:
  std::function<void(const at::Tensor&)> observe_;
};

// As with Tensor.retain_grad, `observe` runs after the user's hooks, which may change the gradient.
void observe_gradient(const at::Tensor& result, std::function<void(const at::Tensor&)> observe) {
  constexpr size_t kOwnKey = SIZE_MAX;  // Tensor.retain_grad uses the result's number.
  if (const auto& node = result.grad_fn()) {
    node->add_retains_grad_hook(std::make_unique<GradientObserver>(std::move(observe)), kOwnKey);
  }
}

}  // namespace

void GradientTap::send_to(const TensorArray::Handle& target) {
  const std::lock_guard lock(mutex_);
  target_ = target;
}

TensorArray::Handle GradientTap::target() {
  const std::lock_guard lock(mutex_);
  return target_.lock();
}

void GradientTap::watch(const at::Tensor& result, std::function<Pieces(const at::Tensor&)> divide) {
  observe_gradient(
      result, [tap = shared_from_this(), divide = std::move(divide)](const at::Tensor& gradient) {
        if (const TensorArray::Handle target = tap->target()) {
          const Pieces pieces = divide(gradient.detach().to_dense());
          target->receive_gradients(pieces.slots, pieces.gradients);
        }
      });
}

at::Tensor GradientTap::watch_element(const at::Tensor& element, int64_t slot) {
  // Not a view: an in-place edit rewrites a view's history, and would drop the hook with it.
  at::Tensor result = element.clone();
  watch(result, [slot](const at::Tensor& gradient) { return Pieces{{slot}, {gradient}}; });
  return result;
}

void GradientTap::watch_stacked(const at::Tensor& result, at::IntArrayRef slots, int64_t dim) {
  watch(result, [slots = slots.vec(), dim](const at::Tensor& gradient) {
    return Pieces{slots, gradient.unbind(dim)};
  });
}

void GradientTap::watch_concatenated(const at::Tensor& result, at::IntArrayRef lengths) {
  watch(result, [lengths = lengths.vec()](const at::Tensor& gradient) {
    return Pieces{slot_range(0, lengths.size()), gradient.split_with_sizes(lengths)};
  });
}

void GradientTap::watch_unlocated(const at::Tensor& result, const Selection& selection) {
  const at::Tensor index =
      selection.index.to(result.device(), at::kLong, /*non_blocking=*/false, /*copy=*/true);
  watch(result, [index, is_stacked = selection.is_stacked](const at::Tensor& gradient) {
    std::vector<int64_t> slots = parse_integers({"retain_grad", ""}, "index", index.view(-1));
    if (index.dim() == 1) {
      return Pieces{slots, is_stacked ? gradient.unbind(0) : std::vector{gradient}};
    }
    std::sort(slots.begin(), slots.end());
    slots.erase(std::unique(slots.begin(), slots.end()), slots.end());
    at::DimVector row_shape(gradient.dim(), 1);
    row_shape[0] = -1;
    Pieces pieces{slots, {}};
    for (const int64_t slot : slots) {
      pieces.gradients.push_back(gradient.masked_fill(index.ne(slot).view(row_shape), 0));
    }
    return pieces;
  });
}

}  // namespace tensorarray
