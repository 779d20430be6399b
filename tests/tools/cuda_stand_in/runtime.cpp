// Refuses what CUDA refuses. It also refuses what CUDA would take and then get wrong at random: a
// launch that torch's work is not ordered with, and unloading code that may still run.

#include "runtime.h"

#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <utility>

long gpu_shared_bytes, gpu_cluster_blocks, gpu_threads = 1024, gpu_has_code = 1;
long gpu_stream = 1, gpu_is_capturing, gpu_sampling = 1, gpu_lost_launch;
long gpu_loads, gpu_unloads, gpu_recorded_tensors;

struct StandInStream {};

struct StandInKernel {
  emulator::Function function;
  StandInLibrary* library = nullptr;
  size_t most_shared_bytes = 48 * 1024;  // Until it opts in to more.
};

struct StandInLibrary {
  void* code;
  std::map<std::string, StandInKernel> kernels;
  long last_launch = 0;
  bool is_in_a_graph = false;
};

inline namespace stand_in {

thread_local int current_gpu = 0;

namespace {

constexpr unsigned kMostBlocks = (1u << 31) - 1;
constexpr unsigned kMostParameterBytes = 32764;
constexpr long kLargestPortableCluster = 8;

StandInStream streams[2][4];
thread_local cudaError_t last_error;
std::mutex mutex;
long launches, finished_launches;

#define REQUIRE(condition, error) \
  if (!(condition))               \
  return last_error = (error)
#define REQUIRE_CONTEXT() \
  REQUIRE(current_gpu == kTensorsGpu, "this call makes a context on a GPU that has no tensors")

const StandInKernel& kernel_at(const void* handle) {
  return *static_cast<const StandInKernel*>(handle);
}

// Loading is lazy, so bad code shows only once a kernel is needed in a context.
cudaError_t check_loads() {
  REQUIRE_CONTEXT();
  REQUIRE(gpu_has_code, "no kernel image is available for execution on the device");
  return cudaSuccess;
}

long most_threads(const StandInKernel& kernel) {
  return std::min<long>(kernel.function.most_threads, gpu_threads);
}

long largest_cluster() {
  return std::min(gpu_cluster_blocks, kLargestPortableCluster);
}

cudaError_t check_config(const StandInKernel& kernel, const cudaLaunchConfig_t& config) {
  if (const cudaError_t error = check_loads()) {
    return error;
  }
  REQUIRE(config.gridDim.x > 0 && config.gridDim.x <= kMostBlocks, "invalid grid size");
  REQUIRE(config.gridDim.x % kernel.function.team == 0, "the grid is not made of whole clusters");
  REQUIRE(config.blockDim.x > 0 && config.blockDim.x <= most_threads(kernel), "invalid block size");
  REQUIRE(config.dynamicSmemBytes <= kernel.most_shared_bytes, "too much shared memory");
  return cudaSuccess;
}

}  // namespace

cudaStream_t current_stream() {
  return gpu_stream == 0 ? nullptr : &streams[current_gpu][gpu_stream];
}

cudaError_t is_capturing(bool* answer) {
  REQUIRE_CONTEXT();
  *answer = gpu_is_capturing;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  REQUIRE_CONTEXT();
  REQUIRE(stream == current_stream(), "it waits for a stream that has none of torch's work");
  REQUIRE(!gpu_is_capturing, "operation not permitted when stream is capturing");
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(mutex);
  finished_launches = launches;
  return cudaStreamSynchronize(current_stream());
}

// The code is a shared library, whose header says how long it is, as a cubin's does.
cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, std::nullptr_t,
                                std::nullptr_t, unsigned, std::nullptr_t, std::nullptr_t,
                                unsigned) {
  REQUIRE(std::strncmp(static_cast<const char*>(code), ELFMAG, SELFMAG) == 0, "invalid image");
  const auto* header = static_cast<const Elf64_Ehdr*>(code);
  const ssize_t size = header->e_shoff + header->e_shnum * header->e_shentsize;
  std::string path = std::filesystem::temp_directory_path() / "kernels-XXXXXX";
  const int file = mkstemp(path.data());
  void* loaded = write(file, code, size) == size ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  close(file);
  unlink(path.c_str());
  REQUIRE(loaded, "invalid image");
  *library = new StandInLibrary{loaded};
  ++gpu_loads;
  return cudaSuccess;
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  REQUIRE(!library->is_in_a_graph, "it unloads a kernel that a CUDA graph holds");
  REQUIRE(library->last_launch <= finished_launches, "it unloads a kernel that may be running");
  dlclose(library->code);
  delete library;
  ++gpu_unloads;
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  void* describe = dlsym(library->code, (std::string("describe_") + name).c_str());
  REQUIRE(describe, "named symbol not found");
  *kernel = &library->kernels[name];
  **kernel = {reinterpret_cast<emulator::Function (*)()>(describe)(), library};
  return cudaSuccess;
}

cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t kernel, cudaFuncAttribute, int value,
                                            int device) {
  REQUIRE(device == kTensorsGpu, "it sets an attribute for a GPU that has no tensors");
  REQUIRE(0 <= value && value <= gpu_shared_bytes, "too much shared memory");
  kernel->most_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  const int team = kernel_at(kernel).function.team;
  *attributes = {static_cast<int>(most_threads(kernel_at(kernel))), team > 1 ? team : 0};
  return check_loads();
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, const void* kernel,
                                                 const cudaLaunchConfig_t* config) {
  REQUIRE(gpu_cluster_blocks, "operation not supported");
  *blocks = largest_cluster();
  return check_config(kernel_at(kernel), *config);
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* kernel,
                                           const cudaLaunchConfig_t* config) {
  REQUIRE(gpu_cluster_blocks, "operation not supported");
  *clusters = largest_cluster() / kernel_at(kernel).function.team;
  return check_config(kernel_at(kernel), *config);
}

cudaError_t cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const StandInKernel& kernel = kernel_at(handle);
  if (const cudaError_t error = check_config(kernel, {grid, block, shared_bytes})) {
    return error;
  }
  REQUIRE(kernel.function.team == 1 || kernel.function.team <= largest_cluster(),
          "invalid cluster size");
  REQUIRE(kernel.function.parameter_bytes <= kMostParameterBytes, "too many parameters");
  REQUIRE(stream == current_stream(), "it launches on a stream that has none of torch's work");
  const std::lock_guard lock(mutex);
  if (kernel.library) {
    kernel.library->last_launch = ++launches;
    kernel.library->is_in_a_graph |= gpu_is_capturing;
  }
  if (gpu_is_capturing || (gpu_lost_launch && --gpu_lost_launch == 0)) {
    return cudaSuccess;
  }
  const char* cause = emulator::run(
      kernel.function, arguments,
      {grid.x, block.x, static_cast<unsigned>(shared_bytes), static_cast<unsigned>(gpu_sampling)});
  thread_local std::string message;
  REQUIRE(!cause, (message = std::string("device-side assertion: ") + cause).c_str());
  return cudaSuccess;
}

const void* registered(const emulator::Function& function) {
  static std::map<void (*)(), StandInKernel> kernels;
  const std::lock_guard lock(mutex);
  return &kernels.try_emplace(function.entry, function).first->second;
}

}  // namespace stand_in
