#pragma once

// The CUDA side of each kernel. Call these under `if constexpr (cuda::kBuilt)`.

#include <ATen/core/Tensor.h>

#include "kernels/join_plan.h"
#include "kernels/transfer_plan.h"

namespace tensorarray::cuda {

#ifdef TENSORARRAY_WITH_CUDA
constexpr bool kBuilt = true;
// Whether the current stream is being captured into a CUDA graph.
bool is_capturing();
// Whether the build's architectures cover this GPU.
bool has_code_for(c10::Device device);
// Whether the CUDA runtime is new enough for `load`.
bool can_load_kernels();
#else
constexpr bool kBuilt = false;
inline bool is_capturing() {
  return false;
}
inline bool has_code_for(c10::Device) {
  return false;
}
inline bool can_load_kernels() {
  return false;
}
#endif

// The plan's tables are in host memory.
void join(const JoinPlan& plan, int64_t layout_count, c10::Device device);
void transfer(const TransferPlan& plan, c10::Device device);
void add(const AddPlan& plan, at::ScalarType dtype, c10::Device device);

// A kernel that was compiled at run time. It stays loaded until the process ends.
struct LoadedKernel {
  const void* handle;
  c10::Device device;
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes;
};

const void* load(const std::string& binary, const std::string& name, unsigned shared_bytes,
                 c10::Device device);
void launch(const LoadedKernel& kernel, void** arguments);

void record_current_stream(at::TensorList tensors);

}  // namespace tensorarray::cuda
