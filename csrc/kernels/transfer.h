#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/transfer_plan.h"

namespace tensorarray {

// Some slots of a block: `count` consecutive ones, or those that a tensor on its device names.
struct Selection {
  int64_t first = 0;
  int64_t count = 1;
  at::Tensor index;  // int64. [count] for whole slots, or [count, columns] for one slot per cell.
  at::Tensor mask;   // bool, [columns] or [1] for all. Optional.
  // If not, the count is 1 and the values are a bare element. A squeeze would cost a backward node.
  bool is_stacked = true;

  bool is_per_row() const { return index.defined() && index.dim() == 2; }

  Selection as_element() && {
    is_stacked = false;
    return std::move(*this);
  }

  // Of the values that go to or from `block`.
  at::DimVector shape_in(const at::Tensor& block) const {
    at::DimVector shape(block.sizes());
    shape[0] = count;
    return {shape.begin() + !is_stacked, shape.end()};
  }

  // For consecutive slots.
  at::Tensor view_of(const at::Tensor& block) const {
    return is_stacked ? block.narrow(0, first, count) : block.select(0, first);
  }

  void move_to(at::Device device) {
    for (at::Tensor* tensor : {&index, &mask}) {
      if (tensor->defined() && tensor->device() != device) {
        *tensor = tensor->to(device);
      }
    }
  }

  static Selection range(int64_t first, int64_t count) { return {first, count, {}, {}}; }
  static Selection of(at::Tensor index, at::Tensor mask = {}) {
    const int64_t count = index.size(0);
    return {0, count, std::move(index), std::move(mask)};
  }
};

// The values of a contiguous array and their states. Kernels write to these through pointers, which
// leaves the version counter of `values` to record edits by users.
struct Block {
  at::Tensor values;   // [capacity, *element shape], contiguous. Zeros where nothing is written.
  at::Tensor cells;    // int32 [capacity, columns]. There is one column, or one for each row.
  at::Tensor lengths;  // int64 [columns]: one past the highest slot written.

  int64_t columns() const { return lengths.size(0); }
};

// Whether the three tensors have the shapes and dtypes above.
bool is_consistent(const Block& block);

struct TransferFault {
  Fault fault = Fault::None;
  int64_t slot = 0;
  int64_t column = 0;
};

// Checks the selected cells among the first `size` slots, records the access, and copies to or
// from `dense` unless it is undefined. `dense` is contiguous; so is `trail`, which is optional.
//
// On CPU a fault is returned, and nothing has changed. On CUDA this is one launch, and a fault is a
// device-side assertion.
TransferFault transfer(const Block& block, int64_t size, Access access, const Selection& selection,
                       const at::Tensor& dense, const at::Tensor& trail = {}, CellRules rules = {});

// What happens to a gradient block, for the [items, columns] trail of a transfer.
void take_along_trail(const at::Tensor& gradients, const at::Tensor& trail,
                      const at::Tensor& dense);
void clear_along_trail(const at::Tensor& gradients, const at::Tensor& trail);
void add_along_trail(const at::Tensor& gradients, const at::Tensor& trail, const at::Tensor& dense);

// `value` as plain contiguous memory.
at::Tensor materialized(const at::Tensor& value);

}  // namespace tensorarray
