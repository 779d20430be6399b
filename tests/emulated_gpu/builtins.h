#pragma once

// What csrc/cuda/fused.cuh and the generated source need of CUDA, for the host's compiler.

#include <math.h>

#include <cstdint>
#include <utility>

#include "scheduler.h"

#define __CUDACC_RTC__
#define __global__
#define __device__
#define __forceinline__
#define __cluster_dims__(...)
#define __launch_bounds__(...)
#define __builtin_assume assert
#define assert(condition) ((condition) ? void() : emulator::fail(#condition))
#define __syncthreads emulator::wait_for_block
#define __shfl_xor_sync(mask, value, distance) emulator::exchange_in_warp(value, distance)
#define __int_as_float(bits) __builtin_bit_cast(float, int32_t(bits))
#define threadIdx emulator::self->thread
#define blockIdx emulator::self->block
#define gridDim emulator::self->grid
// The other piece of assembly is a prefetch.
#define asm
#define volatile(text, ...) \
  (__builtin_strstr(#text, "barrier.cluster") ? emulator::wait_for_team() : void())

struct alignas(16) float4 {
  float x, y, z, w;
};

template <typename T>
T min(T a, T b) {
  return a < b ? a : b;
}

inline float rsqrtf(float x) {
  return 1 / sqrtf(x);
}

inline int32_t atomicExch(int32_t* address, int32_t value) {
  return std::exchange(*address, value);
}

inline void atomicMax(long long* address, long long value) {
  *address = *address < value ? value : *address;
}

template <typename... Parameters>
void call_with_words(void (*kernel)(Parameters...), const int64_t* words) {
  [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    kernel(__builtin_bit_cast(Parameters, words[kAt])...);
  }(std::index_sequence_for<Parameters...>());
}
