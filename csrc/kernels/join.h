#pragma once

#include <ATen/core/Tensor.h>

namespace tensorarray {

// How to lay tensors side by side: along a new dimension `dim`, or else along their first.
struct Join {
  bool stacks;
  int64_t dim;
};

// Whether join_kernel can take these, which have one dtype and device, and shapes that fit.
bool join_kernel_accepts(at::TensorList values, Join join);

// Copies all of `values` into a new tensor, on CUDA in one launch. Autograd does not see it.
at::Tensor join_kernel(at::TensorList values, Join join);

}  // namespace tensorarray
