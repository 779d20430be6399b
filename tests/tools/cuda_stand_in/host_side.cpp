// The code of csrc that plans and launches kernels, with the CPU's tensors in the place of a GPU's.
// Loaded before the library, its functions displace the library's own.

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include "runtime.h"

#define C10_CUDA_CHECK(call)                   \
  if (const cudaError_t error = (call)) {      \
    cudaGetLastError();                        \
    TORCH_CHECK(false, "CUDA error: ", error); \
  }

namespace c10::cuda {
inline namespace stand_in {

struct CUDAGuard {
  explicit CUDAGuard(Device) : before(std::exchange(current_gpu, kTensorsGpu)) {}
  ~CUDAGuard() { current_gpu = before; }
  int before;
};

inline int current_device() {
  return current_gpu;
}

inline cudaStream_t getCurrentCUDAStream() {
  return current_stream();
}

enum class CaptureStatus { None, Active };

inline CaptureStatus currentStreamCaptureStatusMayInitCtx() {
  bool answer;
  C10_CUDA_CHECK(is_capturing(&answer));
  return answer ? CaptureStatus::Active : CaptureStatus::None;
}

namespace CUDACachingAllocator {

// It behaves as the cudaMallocAsync allocator, which is the stricter. All memory is from stream 1.
struct Allocator {
  DeleterFnPtr raw_deleter() const { return GetDefaultCPUAllocator()->raw_deleter(); }

  void recordStream(const DataPtr& memory, cudaStream_t stream) {
    TORCH_INTERNAL_ASSERT(memory.get_deleter() == raw_deleter(), "the memory is another's");
    TORCH_INTERNAL_ASSERT(current_gpu == kTensorsGpu && stream == current_stream());
    if (gpu_stream == 1) {
      TORCH_WARN("record_stream was called with the memory's own stream");
    } else {
      ++gpu_recorded_tensors;
    }
  }
};

inline Allocator* get() {
  static Allocator allocator;
  return &allocator;
}

}  // namespace CUDACachingAllocator
}  // namespace stand_in
}  // namespace c10::cuda

// From here on a CPU tensor says that it is on a GPU. The gap keeps the second macro from
// expanding into the first.
#define GAP
#define is_cpu() is_xpu()
#define is_cuda() is_cpu GAP()
#define pinned_memory(is_pinned) pinned_memory(false)

#include "cuda/launchers.cpp"
#include "cuda/loading.cpp"
#include "cuda/streams.cpp"
#include "kernels/first_use.cpp"
#include "kernels/join.cpp"
#include "kernels/transfer.cpp"

extern "C" void forget_first_use() {
  for (auto& verdict : tensorarray::verdicts) {
    verdict = tensorarray::Verdict::Untried;
  }
}

extern "C" int has_pending_error() {
  return cudaGetLastError() != cudaSuccess;
}
