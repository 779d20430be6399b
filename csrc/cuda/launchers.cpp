#include "cuda/launchers.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "cuda/kernels.h"

namespace tensorarray::cuda {

bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

bool has_code_for(c10::Device device) {
  // A failure is not remembered, since it may have been a lack of memory.
  static std::array<std::atomic<bool>, C10_COMPILE_TIME_MAX_GPUS> is_known;
  const c10::DeviceIndex index = device.has_index() ? device.index() : c10::cuda::current_device();
  if (!is_known.at(index)) {
    const c10::cuda::CUDAGuard guard(index);
    is_known[index] = has_code_for_the_current_device();
  }
  return is_known[index];
}

void join(const JoinPlan& plan, int64_t layout_count, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const int64_t piece_bytes = plan.piece_count * sizeof(JoinPiece);
  const int64_t table_bytes = piece_bytes + layout_count * sizeof(CopyLayout);

  // From pinned memory the upload does not block, and torch keeps that memory until it is done.
  const at::Tensor staged = at::empty({table_bytes}, at::dtype(at::kByte).pinned_memory(true));
  auto* host = static_cast<char*>(staged.mutable_data_ptr());
  std::copy_n(plan.pieces, plan.piece_count, reinterpret_cast<JoinPiece*>(host));
  std::copy_n(plan.layouts, layout_count, reinterpret_cast<CopyLayout*>(host + piece_bytes));
  const at::Tensor tables = staged.to(device, at::kByte, /*non_blocking=*/true);

  const auto* uploaded = static_cast<const char*>(tables.const_data_ptr());
  JoinPlan on_device = plan;
  on_device.pieces = reinterpret_cast<const JoinPiece*>(uploaded);
  on_device.layouts = reinterpret_cast<const CopyLayout*>(uploaded + piece_bytes);
  launch_join(on_device, c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void transfer(const TransferPlan& plan, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  launch_transfer(plan, c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void add(const AddPlan& plan, at::ScalarType dtype, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const FloatKind kind = dtype == at::kDouble  ? FloatKind::Double
                         : dtype == at::kFloat ? FloatKind::Float
                         : dtype == at::kHalf  ? FloatKind::Half
                                               : FloatKind::BFloat16;
  launch_add(plan, kind, c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

// The toolkit gives the headers, but the library is the one that torch has loaded.
#define TENSORARRAY_CAN_LOAD_KERNELS (CUDART_VERSION >= 12080 && TORCHS_CUDART_VERSION >= 12080)

bool can_load_kernels() {
  return TENSORARRAY_CAN_LOAD_KERNELS;
}

const void* load(const std::string& binary, const std::string& name, unsigned shared_bytes,
                 c10::Device device) {
#if TENSORARRAY_CAN_LOAD_KERNELS
  const c10::cuda::CUDAGuard guard(device);
  cudaLibrary_t library;
  cudaKernel_t kernel;
  C10_CUDA_CHECK(
      cudaLibraryLoadData(&library, binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  C10_CUDA_CHECK(cudaLibraryGetKernel(&kernel, library, name.c_str()));
  C10_CUDA_CHECK(cudaKernelSetAttributeForDevice(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes, device.index()));
  return kernel;
#else
  TORCH_INTERNAL_ASSERT(false);
#endif
}

void launch(const LoadedKernel& kernel, void** arguments) {
  const c10::cuda::CUDAGuard guard(kernel.device);
  C10_CUDA_CHECK(cudaLaunchKernel(kernel.handle, kernel.blocks, kernel.threads, arguments,
                                  kernel.shared_bytes, c10::cuda::getCurrentCUDAStream()));
}

void record_current_stream(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    c10::cuda::CUDACachingAllocator::recordStream(
        tensor.storage().data_ptr(), c10::cuda::getCurrentCUDAStream(tensor.get_device()));
  }
}

}  // namespace tensorarray::cuda
