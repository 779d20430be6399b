#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace tensorarray::cuda {

constexpr int kThreads = 256;

// Kernels loop over their work, so that its amount is not limited by the grid.
template <typename... Parameters>
cudaError_t launch_blocks(void (*kernel)(Parameters...), int64_t blocks, cudaStream_t stream,
                          Parameters... arguments) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  const dim3 grid(static_cast<unsigned>(blocks < kMaxBlocks ? blocks : kMaxBlocks));
  void* addresses[] = {&arguments...};
  return cudaLaunchKernel(kernel, grid, dim3(kThreads), addresses, 0, stream);
}

__device__ inline int64_t first_of_thread() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

__device__ inline int64_t threads_in_grid() {
  return int64_t{gridDim.x} * kThreads;
}

// Calls `use` with a zero of the unsigned type that is `bytes` wide.
template <typename Use>
__device__ void with_word(int bytes, Use use) {
  switch (bytes) {
    case 16:
      return use(uint4{});
    case 8:
      return use(uint64_t{});
    case 4:
      return use(uint32_t{});
    case 2:
      return use(uint16_t{});
    default:
      return use(uint8_t{});
  }
}

}  // namespace tensorarray::cuda
