#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/functional.h>

#include <optional>
#include <variant>
#include <vector>

#include "cpu/vector_kernels.h"
#include "cuda/launchers.h"

namespace tensorarray::loop {

// A contiguous buffer, and which of the steps that it holds is the first of a run.
struct Window {
  at::Tensor buffer;
  int64_t first_step = 0;
};

inline std::vector<Window> windows_of(const std::vector<at::Tensor>& buffers) {
  return c10::fmap(buffers, [](const at::Tensor& buffer) { return Window{buffer}; });
}

// A strided tensor inside one of the buffers that a run is given. All counts are in elements.
struct Operand {
  int64_t buffer;
  int64_t offset;
  int64_t step_stride;  // How far it moves from one step to the next.
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  // In a phase that covers all steps at once: the dimension that is as many times as long, or -1.
  int64_t stretched;
  bool is_whole_buffer;  // Then it has the buffer's own sizes.
};

struct KernelCall {
  cpu::Kernel kernel;
  // The result first. They are matrices, or all are stacks: then each "row" is a whole matrix.
  std::vector<Operand> operands;
  bool is_matmul;
};

// Kernels with equally many rows, in which a row depends only on the same row of earlier results.
// So all of them can run on one tile of rows while it is in cache, and tiles can go to threads.
struct FusedKernels {
  std::vector<KernelCall> calls;
  int64_t tile_rows;
};

// A matmul whose second factor is [panels, inner, width]: its columns, a few at a time, in the
// order in which the kernel reads them. The last panel may be partly unused.
struct PanelMatmul {
  KernelCall call;
};

// As FusedKernels, but one kernel on a GPU. In a phase that is not per step, it loops over the
// steps itself. It takes the first step, the number of steps, and each operand's address, which for
// a whole buffer is followed by its length.
struct GeneratedKernel {
  cuda::LoadedKernel loaded;
  std::vector<Operand> operands;
  bool has_independent_steps;  // Then each step gets blocks of its own.
};

struct OperatorCall {
  struct Input {
    Operand operand;
    size_t argument;
    std::optional<size_t> item;  // Its place, if the argument is a list.
  };
  // Not a handle, which dangles once the library that defined the operator is destroyed.
  c10::FunctionSchema schema;
  std::vector<c10::IValue> arguments;  // With stand-ins for the inputs.
  std::vector<Input> inputs;
  std::vector<std::optional<Operand>> results;  // Where to copy the tensors that it returns.
};

using Instruction = std::variant<FusedKernels, PanelMatmul, GeneratedKernel, OperatorCall>;

struct Phase {
  bool per_step;
  std::vector<Instruction> instructions;
};

// The steps of a rolled loop, forward or backward, as a list of calls on fixed places in memory.
// torch_tensorarray/loops/ writes it. It has no state, so threads may share one.
struct Program {
  std::vector<Phase> phases;
  bool descends = false;
  std::optional<Operand> goes_on;  // A bool. The run ends after the step that makes it false.

  // Runs `count` steps. If `goes_on` ends the loop, it returns after how many.
  std::optional<int64_t> run(const std::vector<Window>& windows, int64_t count) const;
};

}  // namespace tensorarray::loop
