#pragma once

#include "loop/program.h"

namespace tensorarray::loop {

struct Run {
  const std::vector<Window>& windows;
  int64_t count;
};

// An operand in the buffers of one run, at its first step.
struct Place {
  const at::Tensor& buffer;
  at::DimVector sizes;
  int64_t offset;

  Place(const Operand& operand, const Run& run)
      : buffer(run.windows.at(operand.buffer).buffer),
        sizes(at::IntArrayRef(operand.sizes)),
        offset(operand.offset + run.windows[operand.buffer].first_step * operand.step_stride) {
    int64_t last = offset + (run.count - 1) * operand.step_stride;
    for (size_t d = 0; d < sizes.size(); ++d) {
      last += (sizes[d] - 1) * operand.strides[d];
    }
    TORCH_INTERNAL_ASSERT(
        buffer.is_contiguous() && (c10::multiply_integers(sizes) == 0 || last < buffer.numel()),
        "an operand of a rolled loop lies outside its buffer");
    if (operand.stretched >= 0) {
      sizes[operand.stretched] *= run.count;
    }
  }

  char* address() const {
    return static_cast<char*>(buffer.data_ptr()) + offset * buffer.element_size();
  }
};

}  // namespace tensorarray::loop
