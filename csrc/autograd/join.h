#pragma once

#include <ATen/core/Tensor.h>

namespace tensorarray {

// at::stack and at::cat, through the join kernel where it applies. `dim` is not negative.
at::Tensor stack_tensors(at::TensorList values, int64_t dim);
at::Tensor concatenate_tensors(at::TensorList values);

}  // namespace tensorarray
