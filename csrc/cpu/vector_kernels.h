#pragma once

// Kernels on small float32 and bool matrices, with none of the overhead of an ATen call.

#include <cstdint>
#include <string_view>

#include "cpu/prefetcher.h"

namespace tensorarray::cpu {

// Strides count elements. Only a matmul's factors may have a column stride other than 0 or 1.
struct Matrix {
  char* data;
  int64_t row_stride;
  int64_t column_stride;

  // From that element on, if it holds floats. An absent one stays absent.
  Matrix shifted(int64_t rows, int64_t columns) const {
    const int64_t bytes = (rows * row_stride + columns * column_stride) * sizeof(float);
    return {data ? data + bytes : nullptr, row_stride, column_stride};
  }
};

constexpr int kMaxOperands = 4;

// operands[0] is the result, and shares no memory with the others unless a kernel says so.
struct KernelArguments {
  Matrix operands[kMaxOperands];
  int64_t rows;            // Of operands[1].
  int64_t columns;         // Of the result.
  int64_t inner;           // The columns of operands[1], which a matmul or a reduction sums over.
  Prefetcher* prefetcher;  // May be null.
};

using Kernel = void (*)(const KernelArguments&);

// For the instructions that ATen has chosen on this processor. Null if there is no such kernel.
Kernel find_kernel(std::string_view name);

// Those instructions: "AVX512", "AVX2" or "baseline".
std::string_view instruction_set();

// How many columns `matmul` is fastest at. 0 if its instructions are no match for ATen's.
int64_t panel_width();

}  // namespace tensorarray::cpu
