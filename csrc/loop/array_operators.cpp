// How a Program reaches the arrays in a loop's carry: the transfer kernels, on a Block's tensors.

#include <torch/library.h>

#include "array/block_storage.h"
#include "kernels/transfer.h"

namespace tensorarray::loop {
namespace {

void check_fits(const at::Tensor& values, const at::Tensor& index, const at::Tensor& dense) {
  TORCH_INTERNAL_ASSERT(
      values.is_contiguous() && dense.is_contiguous() && index.is_contiguous() &&
      index.scalar_type() == at::kLong && dense.scalar_type() == values.scalar_type() &&
      index.device() == values.device() && dense.device() == values.device() &&
      dense.sizes().equals(stacked_shape(values.sizes().slice(1), index.size(0))));
}

void transfer_cells(const at::Tensor& values, const at::Tensor& cells, const at::Tensor& lengths,
                    const at::Tensor& index, const std::optional<at::Tensor>& mask,
                    const at::Tensor& dense, int64_t access, bool overwrites, bool has_zeros,
                    std::string_view operation, const std::string& name) {
  check_fits(values, index, dense);
  const Block block{values, cells, lengths};
  TORCH_INTERNAL_ASSERT(is_consistent(block));
  const std::string operation_name(operation);
  const Call call{operation_name.c_str(), name};
  check_has_kernels(call, values.device());
  const Selection selection = Selection::of(index, mask.value_or(at::Tensor()));
  const int64_t size = values.size(0);
  raise_if_faulty(
      {call, static_cast<Access>(access), {}, Ledger(size, Growth::Fixed, Rewrite::Refuse)},
      selection,
      transfer(block, size, static_cast<Access>(access), selection, dense, {},
               {overwrites, has_zeros}));
}

// The forward pass has checked these trails.
void take_gradient(const at::Tensor& gradients, const at::Tensor& trail, const at::Tensor& dense,
                   bool overwrites) {
  check_fits(gradients, trail, dense);
  take_along_trail(gradients, trail, dense);
  if (overwrites) {
    clear_along_trail(gradients, trail);
  }
}

void add_gradient(const at::Tensor& gradients, const at::Tensor& trail, const at::Tensor& dense) {
  check_fits(gradients, trail, dense);
  add_along_trail(gradients, trail, dense);
}

}  // namespace

// No stored program can hold these, so they are free to change.
TORCH_LIBRARY_FRAGMENT(_tensorarray_internal, library) {
  library.def(
      "transfer_cells(Tensor(a!) values, Tensor(b!) cells, Tensor(c!) lengths, Tensor index, "
      "Tensor? mask, Tensor(d!) dense, int access, bool overwrites, bool has_zeros, "
      "str operation, str name) -> ()",
      &transfer_cells);
  library.def(
      "take_gradient(Tensor(a!) gradients, Tensor trail, Tensor(b!) dense, bool overwrites) -> ()",
      &take_gradient);
  library.def("add_gradient(Tensor(a!) gradients, Tensor trail, Tensor dense) -> ()",
              &add_gradient);
}

}  // namespace tensorarray::loop
