#pragma once

// The part of CUDA's runtime API that csrc/cuda uses. The names have C++ linkage, so they do not
// displace those of a real runtime that torch has loaded.

#include <cstddef>

#include "emulated_gpu/scheduler.h"

#define CUDART_VERSION 12080

// The machine has two GPUs. Tensors are on the second, while the first is the current one.
constexpr int kTensorsGpu = 1;

// Tests set and read these by name.
extern "C" {
extern long gpu_shared_bytes;    // The most that a block can opt in to.
extern long gpu_cluster_blocks;  // 0 for a GPU without clusters.
extern long gpu_threads;         // The most in a block for which the registers are enough.
extern long gpu_has_code;        // Whether it can run the binaries that it is given.
extern long gpu_stream;          // Torch's current one. Stream 0 is the default stream.
extern long gpu_is_capturing;
extern long gpu_sampling;     // See `emulator::Grid`.
extern long gpu_lost_launch;  // Counts the launches down. The one that ends at 0 does nothing.
extern long gpu_loads, gpu_unloads, gpu_recorded_tensors;
}

using cudaError_t = const char*;  // What is wrong.
constexpr cudaError_t cudaSuccess = nullptr;

struct StandInStream;
struct StandInLibrary;
struct StandInKernel;
using cudaStream_t = const StandInStream*;
using cudaLibrary_t = StandInLibrary*;
using cudaKernel_t = StandInKernel*;

inline namespace stand_in {

struct dim3 {
  constexpr dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct cudaFuncAttributes {
  int maxThreadsPerBlock;
  int requiredClusterWidth;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

extern thread_local int current_gpu;
cudaStream_t current_stream();
cudaError_t is_capturing(bool* answer);

cudaError_t cudaGetLastError();
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, std::nullptr_t,
                                std::nullptr_t, unsigned, std::nullptr_t, std::nullptr_t, unsigned);
cudaError_t cudaLibraryUnload(cudaLibrary_t library);
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name);
cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t kernel, cudaFuncAttribute, int value,
                                            int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, const void* kernel,
                                                 const cudaLaunchConfig_t* config);
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* kernel,
                                           const cudaLaunchConfig_t* config);
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream);

// The same for kernels that are part of the program.
const void* registered(const emulator::Function& function);

template <typename... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)(Parameters...)) {
  return cudaFuncGetAttributes(attributes, registered(emulator::describe(kernel)));
}

template <typename... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(registered(emulator::describe(kernel)), grid, block, arguments,
                          shared_bytes, stream);
}

}  // namespace stand_in
