// Each function sets the device first: the current one need not be the tensors', and a question
// to it would make a context there.

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <map>
#include <mutex>

#include "cuda/launchers.h"

namespace tensorarray::cuda {
namespace {

struct IgnoredWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

bool is_capturing(c10::Device device) {
  if (!device.is_cuda()) {
    return false;
  }
  const c10::cuda::CUDAGuard guard(device);
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

void record_current_stream(at::TensorList tensors) {
  if (!tensors.front().is_cuda() || at::areAnyTensorSubclassLike(tensors)) {
    return;
  }
  const c10::cuda::CUDAGuard guard(tensors.front().device());
  auto* allocator = c10::cuda::CUDACachingAllocator::get();
  // The cudaMallocAsync allocator warns if the stream is the one that the memory was allocated on,
  // and has no way to ask for that stream.
  IgnoredWarnings ignored;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignored);
  for (const at::Tensor& tensor : tensors) {
    // It also asserts that the memory is its own.
    if (tensor.storage().data_ptr().get_deleter() == allocator->raw_deleter()) {
      allocator->recordStream(tensor.storage().data_ptr(), c10::cuda::getCurrentCUDAStream());
    }
  }
}

void keep_for_current_stream(const at::Tensor& tensor) {
  record_current_stream(tensor);
  if (is_capturing(tensor.device())) {
    static std::mutex mutex;
    static auto* in_graphs = new std::map<const void*, at::Tensor>;
    const std::lock_guard lock(mutex);
    in_graphs->emplace(tensor.const_data_ptr(), tensor);
  }
}

void wait_for_current_stream(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  C10_CUDA_CHECK(cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream()));
}

}  // namespace tensorarray::cuda
