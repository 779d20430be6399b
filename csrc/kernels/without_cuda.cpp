// What cuda/launchers.h declares, for a build that leaves that folder out.

#include "cuda/launchers.h"

#ifndef TENSORARRAY_WITH_CUDA

namespace tensorarray::cuda {
namespace {

[[noreturn]] void fail_without_cuda() {
  TORCH_INTERNAL_ASSERT(false, "this build has no CUDA kernels");
}

}  // namespace

bool is_capturing(c10::Device) {
  return false;
}

void record_current_stream(at::TensorList) {}

void keep_for_current_stream(const at::Tensor&) {}

bool has_code_for(c10::Device) {
  return false;
}

bool can_load_kernels() {
  return false;
}

// The callers of the others ask one of the two above first.

void wait_for_current_stream(c10::Device) {
  fail_without_cuda();
}

void join(const JoinPlan&, int64_t, c10::Device) {
  fail_without_cuda();
}

void transfer(const TransferPlan&, c10::Device) {
  fail_without_cuda();
}

void add(const AddPlan&, at::ScalarType, c10::Device) {
  fail_without_cuda();
}

std::vector<LoadedKernel> load(const std::string&, c10::Device, const std::vector<KernelLaunch>&) {
  fail_without_cuda();
}

int largest_cluster(const LoadedKernel&) {
  fail_without_cuda();
}

void launch(const LoadedKernel&, void**) {
  fail_without_cuda();
}

}  // namespace tensorarray::cuda

#endif
