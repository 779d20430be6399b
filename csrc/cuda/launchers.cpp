#include "cuda/launchers.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

#include "cuda/kernels.h"

namespace tensorarray::cuda {

bool has_code_for(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  return has_code_for_the_current_device();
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
  C10_CUDA_CHECK(launch_join(on_device, c10::cuda::getCurrentCUDAStream()));
}

void transfer(const TransferPlan& plan, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  C10_CUDA_CHECK(launch_transfer(plan, c10::cuda::getCurrentCUDAStream()));
}

void add(const AddPlan& plan, at::ScalarType dtype, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const FloatKind kind = dtype == at::kDouble  ? FloatKind::Double
                         : dtype == at::kFloat ? FloatKind::Float
                         : dtype == at::kHalf  ? FloatKind::Half
                                               : FloatKind::BFloat16;
  C10_CUDA_CHECK(launch_add(plan, kind, c10::cuda::getCurrentCUDAStream()));
}

}  // namespace tensorarray::cuda
