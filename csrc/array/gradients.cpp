// TensorArrayGrad: the members of TensorArray that make and fill gradient arrays.

#include <c10/core/GradMode.h>

#include "array/arguments.h"
#include "array/gradient_tap.h"
#include "array/slot_storage.h"
#include "array/tensor_array.h"

namespace tensorarray {
namespace {

at::DimVector prepended(at::IntArrayRef leading, at::IntArrayRef shape) {
  at::DimVector joined(leading);
  joined.append(shape.begin(), shape.end());
  return joined;
}

}  // namespace

TensorArray::GradientArray& TensorArray::gradient_array(const Call& call, const std::string& source,
                                                        at::IntArrayRef leading_shape) {
  TORCH_CHECK_VALUE(!is_gradient(), call,
                    "invalid argument: a gradient array has no gradient arrays of its own");
  if (const auto found = gradients_.find(source); found != gradients_.end()) {
    return found->second;
  }
  Options options;
  options.name = c10::str(name_, name_.empty() ? "" : ".", "grad(", source, ")");
  const auto gradient = c10::make_intrusive<TensorArray>(std::move(options));
  gradient->ledger_ = Ledger(0, Growth::Fixed, Rewrite::Sum);
  gradient->spec_ = spec_;
  if (spec_.shape) {
    gradient->spec_.shape = prepended(leading_shape, *spec_.shape);
    gradient->spec_.validate(call);
  }
  describe_slots_to(*gradient, slot_range(0, ledger_.length()), leading_shape);
  return gradients_[source] = {gradient, !leading_shape.empty() ? Role::Widened : Role::Snapshot};
}

// Gives `gradient` this array's size, and zeros in the shape of what `slots` hold.
void TensorArray::describe_slots_to(TensorArray& gradient, at::IntArrayRef slots,
                                    at::IntArrayRef leading_shape) {
  const Operation call(gradient, "grad", Operation::kOpenOrClosed);
  if (!gradient.storage_) {
    return;
  }
  if (!gradient.spec_.dtype) {
    gradient.spec_.dtype = spec_.dtype;
  }
  if (!gradient.spec_.device) {
    gradient.spec_.device = spec_.device;
  }
  if (!gradient.spec_.knows_shape() && spec_.knows_shape()) {
    gradient.spec_.shape = prepended(leading_shape, *spec_.shape);
  }
  gradient.ledger_.extend(ledger_.size(), ledger_.length());
  SlotStorage& sums = gradient.slot_storage();
  for (const int64_t slot : slots) {
    if (const auto written = storage_->written_shape(slot)) {
      const at::DimVector shape = prepended(leading_shape, *written);
      if (sums.written_shape(slot) != at::IntArrayRef(shape)) {
        sums.set_zeros(slot, shape);
      }
    }
  }
}

TensorArray::Handle TensorArray::grad(const std::string& source) {
  return grad_with_shape(source, c10::List<int64_t>());
}

TensorArray::Handle TensorArray::grad_with_shape(const std::string& source,
                                                 const c10::IValue& shape) {
  const Operation call(*this, "grad");
  const std::vector<int64_t> leading_shape = parse_integers(call, "shape", shape);
  for (const int64_t length : leading_shape) {
    TORCH_CHECK_VALUE(length >= 0, call, "invalid argument: shape ", at::IntArrayRef(leading_shape),
                      " has a negative length");
  }
  ElementSpec{std::nullopt, std::nullopt, at::DimVector(at::IntArrayRef(leading_shape))}.validate(
      call);
  const bool is_new = gradients_.count(source) == 0;
  const int64_t length = current_length(call);
  const auto& [gradient, role] = gradient_array(call, source, leading_shape);
  if (is_new || role == Role::Retained) {  // The ledger has not seen the writes at tensor indices.
    const Operation on_gradient(*gradient, "grad", Operation::kOpenOrClosed);
    gradient->ledger_.extend(0, gradient->storage_ ? length : 0);
  }
  if (ledger_.grows()) {
    ledger_.set_growth(Growth::StoppedByGrad);
  }
  if (made_untapped_read_ && !made_tapped_read_) {
    TORCH_WARN(call, "backward will not fill this gradient array, because no read so far was ",
               "retained; call retain_grad() before reading");
  }
  return gradient;
}

void TensorArray::retain_grad(const std::string& source) {
  const Operation call(*this, "retain_grad");
  GradientArray& gradient = gradient_array(call, source, {});
  TORCH_CHECK_VALUE(gradient.role != Role::Widened, call, "shape mismatch: source '", source,
                    "' has the extra dimensions of grad_with_shape(); use another source");
  TORCH_CHECK(!gradient.array->closed(), call, "the gradient array of source '", source,
              "' is closed; use another source");
  if (gradient.role != Role::Retained) {
    describe_slots_to(*gradient.array, slot_range(0, ledger_.length()));
    gradient.role = Role::Retained;
  }
  if (!tap_) {
    tap_ = std::make_shared<GradientTap>();
  }
  tap_->send_to(gradient.array);
}

bool TensorArray::should_tap(const at::Tensor& result) {
  if (!result.requires_grad() || !c10::GradMode::is_enabled() || is_gradient()) {
    return false;
  }
  (tap_ ? made_tapped_read_ : made_untapped_read_) = true;
  return tap_ != nullptr;
}

void TensorArray::receive_gradients(at::IntArrayRef slots, at::TensorList gradients) {
  const Operation call(*this, "retain_grad", Operation::kOpenOrClosed);
  if (!storage_) {
    return;
  }
  SlotStorage& sums = slot_storage();
  for (const int64_t slot : ledger_.reopen_read_slots()) {
    if (const auto shape = sums.written_shape(slot)) {
      sums.set_zeros(slot, *shape);
    }
  }
  for (size_t k = 0; k < slots.size(); ++k) {
    const at::Tensor& gradient = gradients[k];
    // With overwrite, the element that was read may have given way to one of another shape.
    if (!sums.written_shape(slots[k]).value_or(gradient.sizes()).equals(gradient.sizes())) {
      continue;
    }
    const at::Tensor& sum = sums.value(call, slots[k]);
    // A copy, because autograd reuses a gradient's memory.
    sums.set_value(slots[k], sum.defined() ? sum.add(gradient) : gradient.clone());
    ledger_.record(Access::Write, slots[k]);
  }
}

}  // namespace tensorarray
