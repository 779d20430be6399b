// The members of TensorArray that write only if a mask is true.

#include <ATen/ops/full.h>

#include "array/arguments.h"
#include "array/block_storage.h"
#include "array/tensor_array.h"

namespace tensorarray {
namespace {

void check_mask(const Call& call, const c10::IValue& mask) {
  const auto is_flag = [](const at::Tensor& tensor) {
    return tensor.defined() && !tensor.is_meta() && !tensor.is_nested() &&
           tensor.layout() == at::kStrided && tensor.scalar_type() == at::kBool &&
           tensor.numel() == 1;
  };
  TORCH_CHECK_TYPE(mask.isNone() || mask.isBool() || (mask.isTensor() && is_flag(mask.toTensor())),
                   call, "invalid argument: mask must be a bool, or a bool tensor with one ",
                   "element; write_rows takes one for each row");
}

bool is_true(const c10::IValue& mask) {
  return mask.isTensor() ? mask.toTensor().item<bool>() : mask.isNone() || mask.toBool();
}

}  // namespace

void TensorArray::skip_write(const Call& call, const at::Tensor& value) {
  ElementSpec spec = spec_;
  spec.admit_type(call, value);
  spec.admit_shape(call, value.sizes());
  refit_block(call, spec);
  commit_write({}, std::move(spec));
}

bool TensorArray::write_if_on_device(const Call& call, const c10::IValue* index,
                                     const at::Tensor& value, const c10::IValue& mask) {
  if (!contiguous_ || ledger_.grows() || !mask.isTensor() || !mask.toTensor().is_cuda() ||
      !value.defined() || value.device() != mask.toTensor().device()) {
    return false;
  }
  ElementSpec spec = spec_;
  spec.admit_type(call, value);
  at::Tensor slot = index ? index_on_device(call, *index, /*is_list=*/false, value) : at::Tensor();
  if (!slot.defined()) {
    const int64_t number = index ? parse_integer(call, "index", *index) : 0;
    slot = at::full({1}, number, value.options().dtype(at::kLong));
    slot = index ? slot : block_storage(call).plus_length(slot);
  }
  const at::Tensor flag = materialized(mask.toTensor()).view(1);
  write_unlocated(call, Selection::of(slot, flag).as_element(), value, std::move(spec));
  return true;
}

void TensorArray::write_if(const c10::IValue& index, const at::Tensor& value,
                           const c10::IValue& mask) {
  const Operation call(*this, "write");
  check_mask(call, mask);
  if (!write_if_on_device(call, &index, value, mask)) {
    is_true(mask) ? write_one(call, index, /*counts_back=*/false, value) : skip_write(call, value);
  }
}

void TensorArray::append_if(const at::Tensor& value, const c10::IValue& mask) {
  const Operation call(*this, "append");
  check_mask(call, mask);
  if (!write_if_on_device(call, nullptr, value, mask)) {
    is_true(mask) ? write_slot(call, parse_index(call, current_length(call)), value)
                  : skip_write(call, value);
  }
}

}  // namespace tensorarray
