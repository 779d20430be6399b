#include "array/slot_storage.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <unordered_map>

#include "array/arguments.h"
#include "autograd/join.h"
#include "cuda/launchers.h"

namespace tensorarray {
namespace {

// An edit through one of torch.func's wrappers need not move the wrapper's version counter.
bool hides_edits(const at::Tensor& value) {
  return value.key_set().has_any(at::kFunctorchWrappedTensors);
}

// A reference keeps its history under no_grad, so a copy that stands in for one does too.
at::Tensor stand_in(const at::Tensor& value) {
  const c10::AutoGradMode grad_mode(true);
  return value.clone();
}

// `value`, or a copy if its own version counter would not show an edit.
at::Tensor with_reliable_version(const at::Tensor& value) {
  if (value.is_inference()) {
    const c10::InferenceMode normal_mode(false);
    return value.clone();
  }
  return hides_edits(value) ? stand_in(value) : value;
}

// Clearing frees the elements while the join may still be queued on a stream other than theirs,
// and the user holds none of them to call record_stream on.
void keep_until_joined(const Request& request, at::TensorList values) {
  if (request.access == Access::ReadAndClear) {
    cuda::record_current_stream(values);
  }
}

}  // namespace

thread_local bool results_are_discarded = false;

std::shared_ptr<const at::DimVector> SlotStorage::shared_shape(at::IntArrayRef shape) {
  if (!last_shape_ || !shape.equals(*last_shape_)) {
    last_shape_ = std::make_shared<const at::DimVector>(shape);
  }
  return last_shape_;
}

SlotStorage::Slot SlotStorage::holding(const at::Tensor& value) {
  at::Tensor held = with_reliable_version(value);
  const int64_t version = held._version();
  return {std::move(held), version, shared_shape(value.sizes())};
}

SlotStorage::Slot& SlotStorage::allocated(int64_t slot) {
  if (static_cast<size_t>(slot) >= slots_.size()) {
    slots_.resize(slot + 1);
  }
  return slots_[slot];
}

const at::Tensor& SlotStorage::value(const Call& call, int64_t slot) const {
  static const at::Tensor kNone;
  if (static_cast<size_t>(slot) >= slots_.size()) {
    return kNone;
  }
  const Slot& held = slots_[slot];
  TORCH_CHECK(!held.value.defined() || held.value._version() == held.version, call,
              "the tensor at index ", slot, ", or one that shares its memory, was modified in ",
              "place after it was written; write a clone, or use an out-of-place operation");
  return held.value;
}

void SlotStorage::set_value(int64_t slot, const at::Tensor& value) {
  allocated(slot) = holding(value);
}

void SlotStorage::set_zeros(int64_t slot, at::IntArrayRef shape) {
  allocated(slot) = {at::Tensor(), 0, shared_shape(shape)};
}

std::optional<at::IntArrayRef> SlotStorage::written_shape(int64_t slot) const {
  if (static_cast<size_t>(slot) >= slots_.size() || !slots_[slot].shape) {
    return std::nullopt;
  }
  return at::IntArrayRef(*slots_[slot].shape);
}

SlotStorage::Slot SlotStorage::after_write(const Request& request, const Slot& before, int64_t slot,
                                           const at::Tensor& addend) {
  if (request.ledger.rewrite() != Rewrite::Sum || !before.shape) {
    return holding(addend);
  }
  TORCH_CHECK_VALUE(addend.sizes().equals(*before.shape), request.call, "shape mismatch: index ",
                    slot, " sums values of shape ", at::IntArrayRef(*before.shape), " but got ",
                    addend.sizes());
  if (!before.value.defined()) {
    return holding(addend);
  }
  TORCH_CHECK_TYPE(addend.scalar_type() != at::kBool, request.call,
                   "invalid argument: a gradient array cannot sum booleans");
  value(request.call, slot);
  return holding(before.value.add(addend));
}

void SlotStorage::write(const Request& request, int64_t slot, const at::Tensor& value) {
  Slot& target = allocated(slot);
  target = after_write(request, target, slot, value);
}

void SlotStorage::write_each(const Request& request, at::IntArrayRef slots, at::TensorList values) {
  allocated(*std::max_element(slots.begin(), slots.end()));
  std::vector<Slot> staged;
  staged.reserve(slots.size());
  std::unordered_map<int64_t, size_t> latest_sum;
  for (size_t k = 0; k < slots.size(); ++k) {
    const Slot* before = &slots_[slots[k]];
    if (request.ledger.rewrite() == Rewrite::Sum) {
      if (const auto [entry, is_first] = latest_sum.try_emplace(slots[k], k); !is_first) {
        before = &staged[std::exchange(entry->second, k)];
      }
    }
    staged.push_back(after_write(request, *before, slots[k], values[k]));
  }
  for (size_t k = 0; k < slots.size(); ++k) {
    slots_[slots[k]] = std::move(staged[k]);
  }
}

void SlotStorage::write_stacked(const Request& request, at::IntArrayRef slots,
                                const at::Tensor& rows) {
  write_each(request, slots, with_reliable_version(rows).unbind(0));
}

void SlotStorage::write_split(const Request& request, at::IntArrayRef slots,
                              const at::Tensor& value, at::IntArrayRef lengths) {
  write_each(request, slots, with_reliable_version(value).split_with_sizes(lengths));
}

at::Tensor SlotStorage::value_or_zeros(const Request& request, int64_t slot) const {
  if (const at::Tensor& held = value(request.call, slot); held.defined()) {
    return held;
  }
  const auto shape = written_shape(slot);
  return zeros_of(shape ? *shape : empty_slot_shape(request, slot), request.spec.options());
}

std::vector<at::Tensor> SlotStorage::values_or_zeros(const Request& request,
                                                     at::IntArrayRef slots) const {
  std::vector<at::Tensor> values;
  values.reserve(slots.size());
  for (const int64_t slot : slots) {
    values.push_back(value_or_zeros(request, slot));
  }
  return values;
}

void SlotStorage::release_if_cleared(const Request& request, at::IntArrayRef slots) {
  if (request.access != Access::ReadAndClear) {
    return;
  }
  for (const int64_t slot : slots) {
    if (static_cast<size_t>(slot) < slots_.size()) {
      slots_[slot].value.reset();
    }
  }
}

at::Tensor SlotStorage::read(const Request& request, int64_t slot) {
  at::Tensor result = value_or_zeros(request, slot);
  if (request.access == Access::Read && hides_edits(result)) {
    return stand_in(result);
  }
  release_if_cleared(request, slot);
  return result;
}

at::Tensor SlotStorage::read_stacked(const Request& request, at::IntArrayRef slots, int64_t dim,
                                     bool /*as_view*/) {
  const std::vector<at::Tensor> values = values_or_zeros(request, slots);
  const at::IntArrayRef shape = values.front().sizes();
  for (size_t k = 1; k < values.size(); ++k) {
    TORCH_CHECK_VALUE(values[k].sizes().equals(shape), request.call, "shape mismatch: index ",
                      slots[0], " has shape ", shape, " but index ", slots[k], " has ",
                      values[k].sizes(), "; concat() and to_jagged() take unequal first lengths");
  }
  dim = wrap_dim(request.call, dim, shape.size() + 1);
  at::Tensor result = results_are_discarded ? values.back() : stack_tensors(values, dim);
  keep_until_joined(request, values);
  release_if_cleared(request, slots);
  return result;
}

at::Tensor SlotStorage::read_concatenated(const Request& request, at::IntArrayRef slots,
                                          std::vector<int64_t>& lengths) {
  const std::vector<at::Tensor> values = values_or_zeros(request, slots);
  const at::IntArrayRef first = values.front().sizes();
  for (size_t k = 0; k < values.size(); ++k) {
    const at::IntArrayRef shape = values[k].sizes();
    check_concatenable(request.call, shape);
    TORCH_CHECK_VALUE(shape.slice(1).equals(first.slice(1)), request.call, "shape mismatch: index ",
                      slots[0], " has shape ", first, " but index ", slots[k], " has ", shape,
                      "; only the first length may differ");
    lengths.push_back(shape[0]);
  }
  at::Tensor result = results_are_discarded ? values.back() : concatenate_tensors(values);
  keep_until_joined(request, values);
  release_if_cleared(request, slots);
  return result;
}

std::unique_ptr<Storage> SlotStorage::converted(const Call& call, const Convert& convert) const {
  auto copy = std::make_unique<SlotStorage>();
  copy->slots_ = slots_;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    if (const at::Tensor& held = value(call, slot); held.defined()) {
      copy->set_value(slot, convert(held));
    }
  }
  return copy;
}

}  // namespace tensorarray
