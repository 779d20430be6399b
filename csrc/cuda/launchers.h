#pragma once

// All that the rest of the library asks of CUDA. A build without CUDA gets these functions from
// kernels/without_cuda.cpp.

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "kernels/join_plan.h"
#include "kernels/transfer_plan.h"

namespace tensorarray::cuda {

#ifdef TENSORARRAY_WITH_CUDA
constexpr bool kBuilt = true;
#else
constexpr bool kBuilt = false;
#endif

// Whether this is a GPU whose current stream is being captured into a CUDA graph.
bool is_capturing(c10::Device device);
// Keeps the allocator from reusing their memory before the current stream is done with it. The
// tensors have one device, which need not be a GPU.
void record_current_stream(at::TensorList tensors);
// The same for a tensor that only we own. If the stream is being captured, it lasts for good, since
// a replay may read it at any later time.
void keep_for_current_stream(const at::Tensor& tensor);
void wait_for_current_stream(c10::Device device);

// Whether the build's architectures cover this GPU.
bool has_code_for(c10::Device device);
// The plan's tables are in host memory.
void join(const JoinPlan& plan, int64_t layout_count, c10::Device device);
void transfer(const TransferPlan& plan, c10::Device device);
void add(const AddPlan& plan, at::ScalarType dtype, c10::Device device);

struct Library;

struct KernelLaunch {
  std::string name;
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes;
};

// A kernel that was compiled at run time. It keeps its library loaded.
struct LoadedKernel {
  std::shared_ptr<Library> library;
  const void* handle;
  KernelLaunch launch;
};

// Whether the CUDA runtime is new enough for `load`.
bool can_load_kernels();
// Throws unless the GPU has taken the code, and has room for each launch.
std::vector<LoadedKernel> load(const std::string& binary, c10::Device device,
                               const std::vector<KernelLaunch>& launches);
// The most blocks of this kernel that the GPU can run as one thread block cluster.
int largest_cluster(const LoadedKernel& kernel);
void launch(const LoadedKernel& kernel, void** arguments);

}  // namespace tensorarray::cuda
