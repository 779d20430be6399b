// The members of TensorArray by which a rolled loop takes its slots, and gives them back.

#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>

#include "array/arguments.h"
#include "array/block_storage.h"
#include "array/slot_storage.h"
#include "array/tensor_array.h"
#include "autograd/join.h"

namespace tensorarray {
namespace {

// As in a plain loop, an edit of one must not count for the others, which it would among views.
std::vector<at::Tensor> separate_rows(const at::Tensor& values) {
  if (values.dim() == 1 || values.numel() == 0) {
    return values.unbind(0);
  }
  return values.clone().flatten(0, 1).unsafe_split(values.size(1));
}

}  // namespace

std::optional<at::IntArrayRef> TensorArray::common_shape(const Call& call) {
  if (spec_.knows_shape()) {
    return *spec_.shape;
  }
  std::optional<at::IntArrayRef> common;
  for (int64_t slot = 0; slot < ledger_.touched(); ++slot) {
    if (const auto shape = storage_->written_shape(slot)) {
      TORCH_CHECK_VALUE(!common || shape->equals(*common), call, "shape mismatch: elements differ");
      common = shape;
    }
  }
  return common;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> TensorArray::leading_slots(int64_t count) {
  const Operation call(*this, "scan");
  if (contiguous_ && block_storage(call).is_allocated()) {
    const Block block = block_storage(call).contents(call, std::min(count, ledger_.size()));
    return {block.values, block.cells, block.lengths};
  }
  const at::TensorOptions options = spec_.options();
  const auto shape = common_shape(call);
  const at::Tensor zeros = shape ? zeros_of(*shape, options) : zeros_of({0}, options);
  std::vector<at::Tensor> elements(std::min(count, ledger_.touched()), zeros);
  std::vector<int32_t> states(elements.size());
  for (size_t slot = 0; slot < elements.size(); ++slot) {
    states[slot] = static_cast<int32_t>(ledger_.state(slot));
    if (!contiguous_ && slot_storage().value(call, slot).defined()) {
      elements[slot] = slot_storage().value(call, slot);
    }
  }
  return {elements.empty() ? zeros_of(stacked_shape(zeros.sizes(), 0), options)
                           : stack_tensors(elements, 0),
          at::tensor(states, at::kInt).unsqueeze(1).to(options.device()),
          at::full({1}, ledger_.length(), options.dtype(at::kLong))};
}

void TensorArray::assign_to_slots(const Block& block) {
  const at::Tensor states = block.cells.select(1, 0).cpu().contiguous();
  const int64_t length = block.lengths.max().item<int64_t>();
  const std::vector<at::Tensor> rows =
      separate_rows(block.values.narrow(0, 0, std::min(length, block.values.size(0))));
  for (int64_t slot = 0; slot < states.size(0); ++slot) {
    const auto state = static_cast<SlotState>(states.const_data_ptr<int32_t>()[slot]);
    if (state == SlotState::Empty) {
      continue;
    }
    // A slot that the loop cannot have written keeps its own tensor, and that tensor's history.
    const bool may_be_new =
        ledger_.state(slot) == SlotState::Empty || ledger_.rewrite() == Rewrite::Replace;
    if (slot < length && state == SlotState::Cleared) {
      slot_storage().set_zeros(slot, rows[slot].sizes());
    } else if (slot < length && may_be_new) {
      slot_storage().set_value(slot, rows[slot]);
    }
    ledger_.set_state(slot, state);
  }
  ledger_.extend(0, length);
}

void TensorArray::assign(const at::Tensor& values, const at::Tensor& cells,
                         const at::Tensor& lengths) {
  const Operation call(*this, "scan");
  const Block block{values, cells, lengths};
  TORCH_INTERNAL_ASSERT(is_consistent(block));
  const int64_t count = values.size(0), size = std::max(count, ledger_.size());
  TORCH_INTERNAL_ASSERT(size == ledger_.size() || ledger_.grows());
  ElementSpec spec = admitted_rows(call, count, values);
  spec.admit_shape(call, values.sizes().slice(1));
  if (!contiguous_) {
    assign_to_slots(block);
  } else if (values.requires_grad() && c10::GradMode::is_enabled()) {
    TORCH_INTERNAL_ASSERT(count == size);
    block_storage(call).assign(call, block);
  } else {
    block_storage(call).assign_leading({call, Access::Write, spec, ledger_}, block, size);
  }
  ledger_.extend(size, 0);
  commit_write({}, std::move(spec));
}

}  // namespace tensorarray
