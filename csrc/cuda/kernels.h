#pragma once

// The entry points of the .cu files, which leave out torch's headers to compile quickly.

#include <cuda_runtime_api.h>

#include "kernels/join_plan.h"
#include "kernels/transfer_plan.h"

namespace tensorarray::cuda {

enum class FloatKind { Half, BFloat16, Float, Double };

// All the kernels are built for the same architectures.
bool has_code_for_the_current_device();
cudaError_t launch_join(const JoinPlan& plan, cudaStream_t stream);
cudaError_t launch_transfer(const TransferPlan& plan, cudaStream_t stream);
cudaError_t launch_add(const AddPlan& plan, FloatKind kind, cudaStream_t stream);

}  // namespace tensorarray::cuda
