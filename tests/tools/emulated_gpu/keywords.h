#pragma once

// CUDA's additions to the language, for the host's compiler.

#include "scheduler.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__
#define __align__(bytes)
#define __cluster_dims__(...)
#define __launch_bounds__(...)
#define __syncthreads emulator::wait_for_block
#define threadIdx emulator::self->thread
#define blockIdx emulator::self->block

struct alignas(16) float4 {
  float x, y, z, w;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
