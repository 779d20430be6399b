#include "autograd/join.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "autograd/modes.h"
#include "kernels/join.h"

namespace tensorarray {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct JoinFunction : torch::autograd::Function<JoinFunction> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, at::TensorList values, Join join) {
    context->set_materialize_grads(false);
    context->saved_data["stacks"] = join.stacks;
    context->saved_data["dim"] = join.dim;
    std::vector<int64_t> lengths(values.size(), 1);
    for (size_t k = 0; !join.stacks && k < values.size(); ++k) {
      lengths[k] = values[k].size(0);
    }
    context->saved_data["lengths"] = lengths;
    return join_kernel(values, join);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const std::vector<int64_t> lengths = context->saved_data["lengths"].toIntVector();
    variable_list pieces(lengths.size());
    if (gradients[0].defined()) {
      const at::Tensor gradient = gradients[0].to_dense();
      pieces = context->saved_data["stacks"].toBool()
                   ? gradient.unbind(context->saved_data["dim"].toInt())
                   : gradient.split_with_sizes(lengths);
    }
    pieces.emplace_back();  // For `join`.
    return pieces;
  }
};

at::Tensor join_tensors(at::TensorList values, Join join) {
  if (is_transformed_or_traced() || std::any_of(values.begin(), values.end(), has_tangent) ||
      !join_kernel_accepts(values, join)) {
    // Elements are never cast, and autocast's rule for these refuses some dtypes.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return join.stacks ? at::stack(values, join.dim) : at::cat(values);
  }
  const bool differentiable =
      c10::GradMode::is_enabled() &&
      std::any_of(values.begin(), values.end(), [](const auto& v) { return v.requires_grad(); });
  return differentiable ? JoinFunction::apply(values, join) : join_kernel(values, join);
}

}  // namespace

at::Tensor stack_tensors(at::TensorList values, int64_t dim) {
  return join_tensors(values, {/*stacks=*/true, dim});
}

at::Tensor concatenate_tensors(at::TensorList values) {
  return join_tensors(values, {/*stacks=*/false, 0});
}

}  // namespace tensorarray
