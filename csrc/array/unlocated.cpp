// The members of TensorArray that take an index which the host does not look at: one that stays on
// the GPU, or one for each row. Only a contiguous array has them.

#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "array/arguments.h"
#include "array/block_storage.h"
#include "array/gradient_tap.h"
#include "array/tensor_array.h"

namespace tensorarray {
namespace {

void check_has_element_rows(const Call& call, const ElementSpec& spec) {
  TORCH_CHECK(spec.knows_shape(), call, "the element shape (", spec.describe_shape(),
              ") is not fully defined; write an element first, or pass element_shape");
  TORCH_CHECK_VALUE(!spec.shape->empty(), call, "a scalar element has no rows");
}

void check_one_per_row(const Call& call, const char* what, const at::Tensor& tensor,
                       const ElementSpec& spec) {
  const int64_t rows = (*spec.shape)[0];
  TORCH_CHECK_VALUE(tensor.dim() == 1 && tensor.size(0) == rows, call, "length mismatch: ", what,
                    " has shape ", tensor.sizes(), ", but needs one entry for each of ", rows,
                    " rows");
}

// As [1, rows].
at::Tensor row_index(const Call& call, const c10::IValue& index, const ElementSpec& spec) {
  check_has_element_rows(call, spec);
  const at::Tensor tensor =
      index.isTensor() ? index.toTensor() : at::tensor(parse_indices(call, index), at::kLong);
  check_index_tensor(call, "index", tensor, /*is_list=*/true);
  check_one_per_row(call, "index", tensor, spec);
  return materialized(tensor.to(at::kLong)).unsqueeze(0);
}

at::Tensor row_mask(const Call& call, const std::optional<at::Tensor>& mask,
                    const ElementSpec& spec) {
  if (!mask) {
    return {};
  }
  TORCH_CHECK_TYPE(mask->defined() && !mask->is_meta() && mask->scalar_type() == at::kBool &&
                       mask->layout() == at::kStrided && !mask->is_nested(),
                   call, "invalid argument: mask must be a dense bool tensor");
  check_one_per_row(call, "mask", *mask, spec);
  return materialized(*mask);
}

}  // namespace

BlockStorage& TensorArray::block_storage(const Call& call) {
  TORCH_CHECK_VALUE(contiguous_, call,
                    "invalid argument: this needs an array made with contiguous=True");
  return static_cast<BlockStorage&>(*storage_);
}

// A write of no elements may still fix a dtype or a device other than that of earlier zeros.
void TensorArray::refit_block(const Call& call, const ElementSpec& spec) {
  if (contiguous_ && block_storage(call).is_allocated()) {
    block_storage(call).allocate({call, Access::Write, spec, ledger_});
  }
}

int64_t TensorArray::current_length(const Call& call) {
  return std::max(ledger_.length(), contiguous_ ? block_storage(call).unlocated_length(call) : 0);
}

at::Tensor TensorArray::index_on_device(const Call& call, const c10::IValue& index, bool is_list,
                                        const at::Tensor& value) {
  if (!contiguous_ || !index.isTensor() || !index.toTensor().defined() ||
      !index.toTensor().is_cuda()) {
    return {};
  }
  const at::Tensor& tensor = index.toTensor();
  check_index_tensor(call, is_list ? "indices" : "index", tensor, is_list);
  const bool stays = value.defined() ? !ledger_.grows() && value.device() == tensor.device()
                                     : spec_.device == tensor.device() && spec_.knows_shape();
  return stays && tensor.numel() > 0 ? materialized(tensor.to(at::kLong)).view(-1) : at::Tensor();
}

void TensorArray::write_unlocated(const Call& call, const Selection& selection,
                                  const at::Tensor& values, ElementSpec spec) {
  spec.admit_shape(call, values.sizes().slice(selection.is_stacked ? 1 : 0));
  block_storage(call).write_unlocated({call, Access::Write, spec, ledger_}, selection, values,
                                      ledger_.size());
  commit_write({}, std::move(spec));
}

at::Tensor TensorArray::read_unlocated(const Call& call, Access access,
                                       const Selection& selection) {
  at::Tensor rows = block_storage(call).read_unlocated({call, access, spec_, ledger_}, selection);
  if (should_tap(rows)) {
    tap_->watch_unlocated(rows, selection);
  }
  return rows;
}

at::Tensor TensorArray::read_rows(const c10::IValue& index) {
  const Operation call(*this, "read_rows");
  block_storage(call);
  return read_unlocated(call, Access::Read,
                        Selection::of(row_index(call, index, spec_)).as_element());
}

void TensorArray::write_rows(const c10::IValue& index, const at::Tensor& value,
                             const std::optional<at::Tensor>& mask) {
  const Operation call(*this, "write_rows");
  BlockStorage& storage = block_storage(call);
  ElementSpec spec = spec_;
  spec.admit_type(call, value);
  spec.admit_shape(call, value.sizes());
  const at::Tensor slots = row_index(call, index, spec);
  const Selection selection = Selection::of(slots, row_mask(call, mask, spec)).as_element();
  int64_t size = ledger_.size();
  if (ledger_.grows() && slots.numel() > 0) {
    const at::Tensor highest =
        (mask ? at::where(selection.mask.to(slots.device()), slots, -1) : slots).max();
    size = std::max(size, parse_index(call, highest) + 1);
  }
  storage.write_unlocated({call, Access::Write, spec, ledger_}, selection, value, size);
  ledger_.extend(size, 0);
  commit_write({}, std::move(spec));
}

at::Tensor TensorArray::lengths() {
  const Operation call(*this, "lengths");
  BlockStorage& storage = block_storage(call);
  check_has_element_rows(call, spec_);
  return storage.row_lengths({call, Access::Read, spec_, ledger_});
}

}  // namespace tensorarray
