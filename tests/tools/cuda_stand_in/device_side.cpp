// The kernels of csrc/cuda, from the source that nvcc compiles.

#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "emulated_gpu/keywords.h"
#include "runtime.h"

#define gridDim emulator::self->grid
#undef CUDA_KERNEL_ASSERT
#define CUDA_KERNEL_ASSERT(condition) ((condition) ? void() : emulator::fail(#condition))

using __half = c10::Half;
using __nv_bfloat16 = c10::BFloat16;

static int atomicExch(int* at, int value) {
  return __atomic_exchange_n(at, value, __ATOMIC_RELAXED);
}

static void atomicMax(long long* at, long long value) {
  if (__atomic_load_n(at, __ATOMIC_RELAXED) < value) {  // No other fiber can come between.
    __atomic_store_n(at, value, __ATOMIC_RELAXED);
  }
}

#include "cuda/join.cu"
#include "cuda/transfer.cu"
