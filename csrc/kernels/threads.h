#pragma once

#include <torch/csrc/stable/ops.h>

namespace tensorarray {

// Runs inside libtorch, on its threads. at::parallel_for is compiled into its caller, so under
// Clang it would start a second OpenMP runtime beside the one that torch was built with.
using torch::stable::parallel_for;

}  // namespace tensorarray
