// Torch's build hides these conversions, to keep its own half types apart.
#undef __CUDA_NO_HALF_CONVERSIONS__
#undef __CUDA_NO_BFLOAT16_CONVERSIONS__

#include <c10/macros/Macros.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/kernels.h"
#include "cuda/words.cuh"

namespace tensorarray::cuda {
namespace {

// The exchange is atomic, so of two threads that name one cell, the second meets the first's mark.
__device__ void check_and_mark(const TransferPlan& plan, int64_t slot, int64_t column) {
  CUDA_KERNEL_ASSERT(slot < kMaxSlots && "TensorArray: an index is too large");
  CUDA_KERNEL_ASSERT(plan.in_range(slot) && "TensorArray: an index is out of range");
  if (!plan.in_range(slot)) {
    return;
  }
  const int32_t before = atomicExch(plan.cells + slot * plan.columns + column,
                                    static_cast<int32_t>(state_after(plan.access)));
  const Fault fault = plan.fault_at(static_cast<SlotState>(before));
  CUDA_KERNEL_ASSERT(fault != Fault::AlreadyWritten && "TensorArray: an index was already written");
  CUDA_KERNEL_ASSERT(fault != Fault::AlreadyRead && "TensorArray: an index was already read");
  CUDA_KERNEL_ASSERT(fault != Fault::Cleared && "TensorArray: an index was cleared");
  CUDA_KERNEL_ASSERT(fault != Fault::NeverWritten && "TensorArray: an index was never written");
  if (plan.access == Access::Write) {
    atomicMax(reinterpret_cast<long long*>(plan.lengths + column), slot + 1LL);
  }
}

// One thread for each word. The thread with a cell's first word also keeps its books.
template <typename Word>
__device__ void transfer_words(const TransferPlan& plan, int64_t words_per_cell) {
  const int64_t total = plan.items * plan.columns * words_per_cell;
  for (int64_t at = first_of_thread(); at < total; at += threads_in_grid()) {
    const int64_t position = at / words_per_cell;
    const int64_t word = at - position * words_per_cell;
    const int64_t item = position / plan.columns;
    const int64_t column = position - item * plan.columns;
    const int64_t slot = plan.slot(item, column);
    const bool masked = plan.is_masked(slot, column);
    if (word == 0 && plan.trail) {
      plan.trail[position] = masked ? -1 : slot;
    }
    if (word == 0 && plan.cells && !masked) {
      check_and_mark(plan, slot, column);
    }
    if (!plan.dense) {
      continue;
    }
    Word* dense = reinterpret_cast<Word*>(plan.dense) + at;
    if (!masked && plan.in_range(slot)) {
      Word* cell = reinterpret_cast<Word*>(plan.block) +
                   (slot * plan.columns + column) * words_per_cell + word;
      if (plan.access == Access::Write) {
        *cell = *dense;
      } else {
        *dense = *cell;
      }
    } else if (plan.access != Access::Write) {
      *dense = Word{};
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    transfer_cells(TransferPlan plan, int unit, int64_t words_per_cell) {
  with_word(unit, [&](auto word) { transfer_words<decltype(word)>(plan, words_per_cell); });
}

template <typename Number, typename Sum>
__global__ void __launch_bounds__(kThreads) add_cells(AddPlan plan) {
  for (int64_t at = first_of_thread(); at < plan.columns * plan.cell_numel;
       at += threads_in_grid()) {
    const int64_t slot = plan.trail[at / plan.cell_numel];
    Number& sum = static_cast<Number*>(plan.block)[slot * plan.columns * plan.cell_numel + at];
    sum = Number(Sum(sum) + Sum(static_cast<const Number*>(plan.dense)[at]));
  }
}

int64_t blocks_for(int64_t threads) {
  return (threads + kThreads - 1) / kThreads;
}

}  // namespace

cudaError_t launch_transfer(const TransferPlan& plan, cudaStream_t stream) {
  const uint64_t misalignment = reinterpret_cast<uintptr_t>(plan.block) |
                                reinterpret_cast<uintptr_t>(plan.dense) | plan.cell_bytes | 16;
  const int unit = static_cast<int>(misalignment & -misalignment);
  const int64_t words_per_cell = plan.dense ? plan.cell_bytes / unit : 1;
  const int64_t blocks = blocks_for(plan.items * plan.columns * words_per_cell);
  return launch_blocks(transfer_cells, blocks, stream, plan, unit, words_per_cell);
}

cudaError_t launch_add(const AddPlan& plan, FloatKind kind, cudaStream_t stream) {
  const auto kernel = kind == FloatKind::Double  ? add_cells<double, double>
                      : kind == FloatKind::Float ? add_cells<float, float>
                      : kind == FloatKind::Half  ? add_cells<__half, float>
                                                 : add_cells<__nv_bfloat16, float>;
  return launch_blocks(kernel, blocks_for(plan.columns * plan.cell_numel), stream, plan);
}

}  // namespace tensorarray::cuda
