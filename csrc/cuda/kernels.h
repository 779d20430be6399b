#pragma once

// The entry points of the .cu files, which leave out torch's headers to compile quickly.

#include <cuda_runtime_api.h>

#include "kernels/join_plan.h"

namespace tensorarray::cuda {

void launch_join(const JoinPlan& plan, cudaStream_t stream);

}  // namespace tensorarray::cuda
