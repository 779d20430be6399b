#include "array/tensor_array.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <sstream>

#include "array/arguments.h"
#include "array/block_storage.h"
#include "array/gradient_tap.h"
#include "array/slot_storage.h"
#include "autograd/modes.h"

namespace tensorarray {
namespace {

// The device as a tensor would report it: "cuda" becomes "cuda:0".
at::Device canonical(at::Device device) {
  return at::empty({0}, at::TensorOptions(device)).device();
}

Ledger initial_ledger(const Call& call, const Options& options) {
  const int64_t size = parse_integer(call, "size", options.size);
  check_size(call, size);
  return Ledger(size, options.dynamic_size ? Growth::Dynamic : Growth::Fixed,
                options.overwrite ? Rewrite::Replace : Rewrite::Refuse);
}

void check_has_rows(const Call& call, const at::Tensor& value) {
  TORCH_CHECK_VALUE(value.dim() > 0, call, "a scalar has no rows to divide; use write()");
}

void check_lengths(const Call& call, at::IntArrayRef lengths, int64_t rows, const Ledger& ledger) {
  int64_t remaining = rows;
  for (const int64_t length : lengths) {
    TORCH_CHECK_VALUE(length >= 0, call, "invalid argument: length ", length, " is negative");
    remaining = std::max<int64_t>(remaining - length, -1);
  }
  TORCH_CHECK_VALUE(remaining == 0, call, "length mismatch: lengths ", lengths,
                    " do not add up to the value's ", rows, " rows");
  const auto count = static_cast<int64_t>(lengths.size());
  check_size(call, count);
  TORCH_CHECK_VALUE(count == ledger.size() || (count > ledger.size() && ledger.grows()), call,
                    "length mismatch: ", count, " lengths for size ", ledger.size(),
                    "; give one for each slot");
}

void check_shape_of_nothing(const Call& call, const ElementSpec& spec, size_t first_needed) {
  TORCH_CHECK(spec.knows_shape(first_needed), call,
              "there are no elements, and the element shape (", spec.describe_shape(),
              ") is not fully defined; pass element_shape");
}

}  // namespace

TensorArray::Operation::Operation(TensorArray& array, const char* operation,
                                  Requirement requirement)
    : Call{operation, array.name_}, lock_(array.mutex_, std::defer_lock) {
  TORCH_CHECK(!array.mutex_.held_by_this_thread(), *this,
              "invalid state: called by a finalizer or a tensor subclass in the middle of another "
              "operation on the same array");
  TORCH_CHECK(requirement == kOpenOrClosed || !is_tracing(), *this,
              "invalid state: export and tracing cannot see this array's state; build a ",
              "TensorArray inside the model, or use torch.compile or torch.jit.script");
  lock_.lock();
  TORCH_CHECK(array.storage_ || requirement == kOpenOrClosed, *this,
              "the array is closed; make a new one");
}

TensorArray::TensorArray(Options options)
    : name_(std::move(options.name)),
      clear_after_read_(options.clear_after_read),
      contiguous_(options.contiguous),
      ledger_(initial_ledger({"__init__", name_}, options)) {
  const Call call{"__init__", name_};
  spec_.dtype = options.dtype;
  if (options.element_shape) {
    spec_.shape.emplace(at::IntArrayRef(*options.element_shape));
  }
  spec_.identical_shapes = options.identical_element_shapes || contiguous_;
  spec_.validate(call);
  if (options.device) {
    spec_.device = canonical(*options.device);
  }
  if (!contiguous_) {
    storage_ = std::make_unique<SlotStorage>();
    return;
  }
  TORCH_CHECK_VALUE(!options.overwrite, call, "invalid argument: contiguous=True excludes ",
                    "overwrite=True, which would change the values under a view");
  storage_ = std::make_unique<BlockStorage>();
  if (spec_.dtype && spec_.device && spec_.knows_shape()) {
    block_storage(call).allocate({call, Access::Write, spec_, ledger_});
  }
}

TensorArray::Handle TensorArray::create(std::optional<at::ScalarType> dtype, c10::IValue size,
                                        bool dynamic_size, bool clear_after_read,
                                        std::optional<std::vector<int64_t>> element_shape,
                                        bool identical_element_shapes, std::string name,
                                        std::optional<at::Device> device, bool overwrite,
                                        bool contiguous) {
  return c10::make_intrusive<TensorArray>(
      Options{dtype, std::move(size), dynamic_size, clear_after_read, std::move(element_shape),
              identical_element_shapes, std::move(name), device, overwrite, contiguous});
}

void TensorArray::release_resources() {
  storage_.reset();
}

SlotStorage& TensorArray::slot_storage() {
  TORCH_INTERNAL_ASSERT(!contiguous_);
  return static_cast<SlotStorage&>(*storage_);
}

void TensorArray::commit_write(at::IntArrayRef slots, ElementSpec spec) {
  spec_ = std::move(spec);
  ledger_.record(Access::Write, slots);
  for (auto& [source, gradient] : gradients_) {
    if (gradient.role == Role::Retained) {
      describe_slots_to(*gradient.array, slots);
    }
  }
}

void TensorArray::write_slot(const Call& call, int64_t slot, const at::Tensor& value) {
  ElementSpec spec = spec_;
  spec.admit_type(call, value);
  ledger_.check(call, Access::Write, slot);
  spec.admit_shape(call, value.sizes());
  storage_->write({call, Access::Write, spec, ledger_}, slot, value);
  commit_write(slot, std::move(spec));
}

ElementSpec TensorArray::admitted_rows(const Call& call, int64_t count,
                                       const at::Tensor& rows) const {
  ElementSpec spec = spec_;
  spec.admit_type(call, rows);
  check_has_rows(call, rows);
  TORCH_CHECK_VALUE(rows.size(0) == count, call, "length mismatch: ", count, " indices for ",
                    rows.size(0), " rows; give one for each row");
  return spec;
}

void TensorArray::write_stacked(const Call& call, at::IntArrayRef slots, const at::Tensor& rows) {
  ElementSpec spec = admitted_rows(call, slots.size(), rows);
  ledger_.check(call, Access::Write, slots);
  spec.admit_shape(call, rows.sizes().slice(1));
  if (!slots.empty()) {
    storage_->write_stacked({call, Access::Write, spec, ledger_}, slots, rows);
  } else {
    refit_block(call, spec);
  }
  commit_write(slots, std::move(spec));
}

at::Tensor TensorArray::read_slot(const Call& call, Access access, int64_t slot) {
  ledger_.check(call, access, slot);
  at::Tensor result = storage_->read({call, access, spec_, ledger_}, slot);
  ledger_.record(access, slot);
  return should_tap(result) ? tap_->watch_element(result, slot) : result;
}

at::Tensor TensorArray::read_stacked(const Call& call, Access access, at::IntArrayRef slots,
                                     int64_t dim, bool as_view) {
  if (slots.empty()) {
    check_shape_of_nothing(call, spec_, 0);
    dim = wrap_dim(call, dim, spec_.shape->size() + 1);
    return at::empty(stacked_shape(*spec_.shape, 0, dim), spec_.options());
  }
  ledger_.check(call, access, slots);
  at::Tensor result = storage_->read_stacked({call, access, spec_, ledger_}, slots, dim, as_view);
  ledger_.record(access, slots);
  if (should_tap(result)) {
    tap_->watch_stacked(result, slots, dim);
  }
  return result;
}

std::tuple<at::Tensor, std::vector<int64_t>> TensorArray::read_concatenated(const Call& call,
                                                                            Access access,
                                                                            int64_t count) {
  std::vector<int64_t> lengths;
  if (count == 0) {
    if (spec_.shape) {
      check_concatenable(call, *spec_.shape);
    }
    check_shape_of_nothing(call, spec_, 1);
    return {at::empty(stacked_shape(at::IntArrayRef(*spec_.shape).slice(1), 0), spec_.options()),
            lengths};
  }
  const std::vector<int64_t> slots = slot_range(0, count);
  ledger_.check(call, access, slots);
  at::Tensor result = storage_->read_concatenated({call, access, spec_, ledger_}, slots, lengths);
  ledger_.record(access, slots);
  if (should_tap(result)) {
    tap_->watch_concatenated(result, lengths);
  }
  return {std::move(result), std::move(lengths)};
}

void TensorArray::write_one(const Call& call, const c10::IValue& index, bool counts_back,
                            const at::Tensor& value) {
  if (const at::Tensor on_device = index_on_device(call, index, /*is_list=*/false, value);
      on_device.defined()) {
    const at::Tensor slot = counts_back ? block_storage(call).counted_back(on_device) : on_device;
    ElementSpec spec = spec_;
    spec.admit_type(call, value);
    return write_unlocated(call, Selection::of(slot).as_element(), value, std::move(spec));
  }
  const int64_t slot = parse_index(call, index);
  write_slot(call, counts_back ? from_end(call, slot) : slot, value);
}

at::Tensor TensorArray::read_one(const Call& call, Access access, const c10::IValue& index,
                                 bool counts_back) {
  if (const at::Tensor on_device = index_on_device(call, index, /*is_list=*/false);
      on_device.defined()) {
    const at::Tensor slot = counts_back ? block_storage(call).counted_back(on_device) : on_device;
    return read_unlocated(call, access, Selection::of(slot).as_element());
  }
  const int64_t slot = parse_index(call, index);
  return read_slot(call, access, counts_back ? from_end(call, slot) : slot);
}

void TensorArray::write(const c10::IValue& index, const at::Tensor& value) {
  const Operation call(*this, "write");
  write_one(call, index, /*counts_back=*/false, value);
}

at::Tensor TensorArray::read(const c10::IValue& index) {
  return read_as(index, std::nullopt);
}

at::Tensor TensorArray::read_as(const c10::IValue& index, std::optional<at::ScalarType> dtype) {
  const Operation call(*this, "read");
  if (dtype) {
    ElementSpec{dtype}.validate(call);
    const at::ScalarType held = spec_.options().dtype().toScalarType();
    TORCH_CHECK_TYPE(*dtype == held, call, "dtype mismatch: the array holds ", dtype_name(held),
                     " but ", dtype_name(*dtype), " was asked for");
  }
  return read_one(call, tensorflow_read(), index, /*counts_back=*/false);
}

void TensorArray::scatter(const c10::IValue& indices, const at::Tensor& value) {
  const Operation call(*this, "scatter");
  if (const at::Tensor on_device = index_on_device(call, indices, /*is_list=*/true, value);
      on_device.defined()) {
    return write_unlocated(call, Selection::of(on_device), value,
                           admitted_rows(call, on_device.size(0), value));
  }
  write_stacked(call, parse_indices(call, indices), value);
}

at::Tensor TensorArray::gather(const c10::IValue& indices) {
  const Operation call(*this, "gather");
  if (const at::Tensor on_device = index_on_device(call, indices, /*is_list=*/true);
      on_device.defined()) {
    return read_unlocated(call, tensorflow_read(), Selection::of(on_device));
  }
  return read_stacked(call, tensorflow_read(), parse_indices(call, indices), 0, /*as_view=*/false);
}

void TensorArray::unstack(const at::Tensor& value, int64_t dim) {
  const Operation call(*this, "unstack");
  ElementSpec(spec_).admit_type(call, value);
  check_has_rows(call, value);
  dim = wrap_dim(call, dim, value.dim());
  check_size(call, value.size(dim));
  write_stacked(call, slot_range(0, value.size(dim)), dim == 0 ? value : value.movedim(dim, 0));
}

at::Tensor TensorArray::stack(int64_t dim) {
  const Operation call(*this, "stack");
  return read_stacked(call, tensorflow_read(), slot_range(0, ledger_.size()), dim,
                      /*as_view=*/true);
}

void TensorArray::split(const at::Tensor& value, const c10::IValue& lengths) {
  const Operation call(*this, "split");
  const std::vector<int64_t> rows_per_slot = parse_integers(call, "lengths", lengths);
  ElementSpec spec = spec_;
  spec.admit_type(call, value);
  check_has_rows(call, value);
  check_lengths(call, rows_per_slot, value.size(0), ledger_);
  const std::vector<int64_t> slots = slot_range(0, rows_per_slot.size());
  ledger_.check(call, Access::Write, slots);
  at::DimVector piece(value.sizes());
  for (const int64_t rows : rows_per_slot) {
    piece[0] = rows;
    spec.admit_shape(call, piece);
  }
  if (!slots.empty()) {
    storage_->write_split({call, Access::Write, spec, ledger_}, slots, value, rows_per_slot);
  } else {
    refit_block(call, spec);
  }
  commit_write(slots, std::move(spec));
}

at::Tensor TensorArray::concat() {
  const Operation call(*this, "concat");
  return std::get<0>(read_concatenated(call, tensorflow_read(), ledger_.size()));
}

std::tuple<at::Tensor, at::Tensor> TensorArray::concat_with_lengths() {
  const Operation call(*this, "concat");
  const auto [values, lengths] = read_concatenated(call, tensorflow_read(), ledger_.size());
  return {values, at::tensor(lengths, at::kLong)};
}

int64_t TensorArray::size() {
  const Operation call(*this, "size");
  return ledger_.size();
}

void TensorArray::close() {
  // Declared first, so that the elements' finalizers run after the lock is released.
  std::unique_ptr<Storage> storage;
  std::map<std::string, GradientArray> gradients;
  const Operation call(*this, "close", Operation::kOpenOrClosed);
  storage.swap(storage_);
  gradients.swap(gradients_);
  tap_.reset();
  ledger_ = Ledger(0, ledger_.growth(), ledger_.rewrite());
}

int64_t TensorArray::length() {
  const Operation call(*this, "__len__");
  return current_length(call);
}

void TensorArray::append(const at::Tensor& value) {
  const Operation call(*this, "append");
  write_slot(call, parse_index(call, current_length(call)), value);
}

int64_t TensorArray::from_end(const Call& call, int64_t index) {
  if (index >= 0) {
    return index;
  }
  const int64_t length = current_length(call);
  TORCH_CHECK_INDEX(index >= -length, call, "index ", index, " is out of range for length ",
                    length);
  return index + length;
}

at::Tensor TensorArray::get(const c10::IValue& index) {
  const Operation call(*this, "__getitem__");
  return read_one(call, Access::Read, index, /*counts_back=*/true);
}

void TensorArray::set(const c10::IValue& index, const at::Tensor& value) {
  const Operation call(*this, "__setitem__");
  write_one(call, index, /*counts_back=*/true, value);
}

at::Tensor TensorArray::slice(const c10::IValue& start, const c10::IValue& stop) {
  const Operation call(*this, "slice");
  const int64_t length = current_length(call);
  const auto clamp = [&](const char* what, const c10::IValue& bound, int64_t if_none) {
    const int64_t position = bound.isNone() ? if_none : parse_integer(call, what, bound);
    return std::clamp<int64_t>(position < 0 ? position + length : position, 0, length);
  };
  const auto slots = slot_range(clamp("start", start, 0), clamp("stop", stop, length));
  return read_stacked(call, Access::Read, slots, 0, /*as_view=*/true);
}

std::tuple<at::Tensor, at::Tensor> TensorArray::jagged_parts() {
  const Operation call(*this, "to_jagged");
  const auto [values, lengths] = read_concatenated(call, Access::Read, current_length(call));
  return {values, at::tensor(lengths, at::kLong)};
}

TensorArray::Handle TensorArray::converted(const Call& call, const Storage::Convert& convert,
                                           std::optional<at::Device> device) {
  Options options;
  options.name = name_;
  options.clear_after_read = clear_after_read_;
  options.contiguous = contiguous_;
  auto copy = c10::make_intrusive<TensorArray>(std::move(options));
  copy->storage_ = storage_->converted(call, convert);
  copy->spec_ = spec_;
  copy->spec_.device = device;
  copy->ledger_ = ledger_;
  if (ledger_.growth() == Growth::StoppedByGrad) {  // The copy has no gradient arrays.
    copy->ledger_.set_growth(Growth::Dynamic);
  }
  return copy;
}

TensorArray::Handle TensorArray::to(at::Device device) {
  const Operation call(*this, "to");
  device = canonical(device);
  return converted(call, [&](const at::Tensor& value) { return value.to(device); }, device);
}

TensorArray::Handle TensorArray::detach() {
  const Operation call(*this, "detach");
  return converted(call, [](const at::Tensor& value) { return value.detach(); }, spec_.device);
}

std::optional<at::ScalarType> TensorArray::dtype() {
  const Operation call(*this, "dtype", Operation::kOpenOrClosed);
  return spec_.dtype;
}

std::optional<at::Device> TensorArray::device() {
  const Operation call(*this, "device", Operation::kOpenOrClosed);
  return spec_.device;
}

std::optional<std::vector<int64_t>> TensorArray::element_shape() {
  const Operation call(*this, "element_shape", Operation::kOpenOrClosed);
  return spec_.shape ? std::optional(at::IntArrayRef(*spec_.shape).vec()) : std::nullopt;
}

bool TensorArray::closed() {
  const Operation call(*this, "closed", Operation::kOpenOrClosed);
  return !storage_;
}

std::string TensorArray::repr() {
  const Operation call(*this, "__repr__", Operation::kOpenOrClosed);
  std::ostringstream out;
  out << "TensorArray(" << (name_.empty() ? "" : "name='" + name_ + "', ");
  if (!storage_) {
    return out.str() + "closed)";
  }
  out << "size=" << ledger_.size();
  if (spec_.dtype) {
    out << ", dtype=" << dtype_name(*spec_.dtype);
  }
  if (spec_.shape) {
    out << ", element_shape=" << spec_.describe_shape();
  }
  if (spec_.device) {
    out << ", device='" << *spec_.device << "'";
  }
  out << (ledger_.grows() ? ", dynamic_size=True" : "")
      << (clear_after_read_ ? "" : ", clear_after_read=False")
      << (ledger_.rewrite() == Rewrite::Replace ? ", overwrite=True" : "")
      << (contiguous_ ? ", contiguous=True" : "") << ")";
  return out.str();
}

}  // namespace tensorarray
