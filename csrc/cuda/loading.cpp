// Loads, launches and unloads the kernels that NVRTC has compiled.

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>
#include <map>
#include <mutex>

#include "cuda/launchers.h"

namespace tensorarray::cuda {

// The toolkit gives the headers, but the library is the one that torch has loaded.
#if CUDART_VERSION >= 12080 && TORCHS_CUDART_VERSION >= 12080

namespace {

// A library may lose its last owner while its kernels are queued, during a capture, or after the
// runtime has shut down. So it waits here for the next load on its GPU.
class RetiredLibraries {
 public:
  void add(c10::Device device, cudaLibrary_t library) {
    const std::lock_guard lock(mutex_);
    by_device_[device.index()].push_back(library);
  }

  std::vector<cudaLibrary_t> take(c10::Device device) {
    const std::lock_guard lock(mutex_);
    return std::exchange(by_device_[device.index()], {});
  }

 private:
  std::mutex mutex_;
  std::map<c10::DeviceIndex, std::vector<cudaLibrary_t>> by_device_;
};

RetiredLibraries& retired() {
  static auto* libraries = new RetiredLibraries;  // A plan may outlive the static objects.
  return *libraries;
}

void unload_retired(c10::Device device) {
  for (cudaLibrary_t library : retired().take(device)) {
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    C10_CUDA_CHECK(cudaLibraryUnload(library));
  }
}

cudaLaunchConfig_t config_of(const KernelLaunch& launch) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.blocks);
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  return config;
}

// A launch that the GPU would refuse has to fail now, while the loop can still fall back to ATen.
void prepare(cudaKernel_t kernel, const KernelLaunch& launch) {
  C10_CUDA_CHECK(cudaKernelSetAttributeForDevice(kernel,
                                                 cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                 launch.shared_bytes, c10::cuda::current_device()));
  // With lazy loading, which is the default, the code reaches the GPU only at this call.
  cudaFuncAttributes attributes;
  C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, static_cast<const void*>(kernel)));
  TORCH_CHECK(static_cast<int>(launch.threads) <= attributes.maxThreadsPerBlock, launch.name,
              " needs ", launch.threads, " threads in a block, and the GPU has room for ",
              attributes.maxThreadsPerBlock);
  if (attributes.requiredClusterWidth > 1) {
    const cudaLaunchConfig_t config = config_of(launch);
    int clusters = 0;
    C10_CUDA_CHECK(
        cudaOccupancyMaxActiveClusters(&clusters, static_cast<const void*>(kernel), &config));
    TORCH_CHECK(clusters > 0, launch.name, " needs a cluster of ", attributes.requiredClusterWidth,
                " blocks, for which the GPU has no room");
  }
}

}  // namespace

struct Library {
  Library(const std::string& binary, c10::Device device) : device(device) {
    C10_CUDA_CHECK(
        cudaLibraryLoadData(&handle, binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  }

  ~Library() {
    if (!is_in_a_graph) {
      retired().add(device, handle);
    }
  }

  cudaLibrary_t handle;
  c10::Device device;
  std::atomic<bool> is_in_a_graph = false;  // Then a replay may need it at any later time.
};

bool can_load_kernels() {
  return true;
}

std::vector<LoadedKernel> load(const std::string& binary, c10::Device device,
                               const std::vector<KernelLaunch>& launches) {
  const c10::cuda::CUDAGuard guard(device);
  if (!is_capturing(device)) {
    unload_retired(device);
  }
  const auto library = std::make_shared<Library>(binary, device);
  std::vector<LoadedKernel> kernels;
  for (const KernelLaunch& launch : launches) {
    cudaKernel_t kernel;
    C10_CUDA_CHECK(cudaLibraryGetKernel(&kernel, library->handle, launch.name.c_str()));
    prepare(kernel, launch);
    kernels.push_back({library, kernel, launch});
  }
  return kernels;
}

int largest_cluster(const LoadedKernel& kernel) {
  const c10::cuda::CUDAGuard guard(kernel.library->device);
  const cudaLaunchConfig_t config = config_of(kernel.launch);
  int blocks = 0;
  C10_CUDA_CHECK(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel.handle, &config));
  return blocks;
}

void launch(const LoadedKernel& kernel, void** arguments) {
  Library& library = *kernel.library;
  const c10::cuda::CUDAGuard guard(library.device);
  if (!library.is_in_a_graph && is_capturing(library.device)) {
    library.is_in_a_graph = true;
  }
  const cudaLaunchConfig_t config = config_of(kernel.launch);
  C10_CUDA_CHECK(cudaLaunchKernel(kernel.handle, config.gridDim, config.blockDim, arguments,
                                  config.dynamicSmemBytes, c10::cuda::getCurrentCUDAStream()));
}

#else

bool can_load_kernels() {
  return false;
}

std::vector<LoadedKernel> load(const std::string&, c10::Device, const std::vector<KernelLaunch>&) {
  TORCH_INTERNAL_ASSERT(false);
}

int largest_cluster(const LoadedKernel&) {
  TORCH_INTERNAL_ASSERT(false);
}

void launch(const LoadedKernel&, void**) {
  TORCH_INTERNAL_ASSERT(false);
}

#endif

}  // namespace tensorarray::cuda
