#pragma once

// The books of a contiguous array, for its own kernel and for those generated for rolled loops.

#include "kernels/transfer_plan.h"

#ifdef __CUDACC_RTC__
#define CUDA_KERNEL_ASSERT assert
#else
#include <c10/macros/Macros.h>
#endif

namespace tensorarray::cuda {

// The exchange is atomic, so of two threads that name one cell, the second meets the first's mark.
__device__ inline void check_and_mark(const TransferPlan& plan, int64_t slot, int64_t column) {
  CUDA_KERNEL_ASSERT(slot < kMaxSlots && "TensorArray: an index is too large");
  CUDA_KERNEL_ASSERT(plan.in_range(slot) && "TensorArray: an index is out of range");
  if (!plan.in_range(slot)) {
    return;
  }
  const int32_t before = atomicExch(plan.cells + slot * plan.columns + column,
                                    static_cast<int32_t>(state_after(plan.access)));
  const Fault fault = fault_of(plan.access, static_cast<SlotState>(before));
  CUDA_KERNEL_ASSERT(fault != Fault::AlreadyWritten && "TensorArray: an index was already written");
  CUDA_KERNEL_ASSERT(fault != Fault::AlreadyRead && "TensorArray: an index was already read");
  CUDA_KERNEL_ASSERT(fault != Fault::Cleared && "TensorArray: an index was cleared");
  if (plan.access == Access::Write) {
    atomicMax(reinterpret_cast<long long*>(plan.lengths + column), slot + 1LL);
  }
}

}  // namespace tensorarray::cuda
