// The saved form of an array. docs/reference/saving.md lists its fields. Every released version of
// it must load for ever, and nothing in it is trusted.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/util/safe_numerics.h>

#include "array/arguments.h"
#include "array/block_storage.h"
#include "array/gradient_tap.h"
#include "array/slot_storage.h"
#include "array/tensor_array.h"

namespace tensorarray {
namespace {

constexpr int64_t kFormatVersion = 1;

void require(bool holds, const char* what) {
  TORCH_CHECK_VALUE(holds, "its ", what, " is missing or wrong");
}

// Takes the fields of a tuple in order.
class Fields {
 public:
  Fields(const c10::IValue& tuple, const char* what) {
    require(tuple.isTuple(), what);
    rest_ = tuple.toTupleRef().elements().asArrayRef();
  }

  bool empty() const { return rest_.empty(); }

  const c10::IValue& next(const char* what) {
    require(!rest_.empty(), what);
    return std::exchange(rest_, rest_.slice(1)).front();
  }

  // Takes the next field only if it is None.
  bool none() { return !rest_.empty() && rest_.front().isNone() && next("").isNone(); }

  int64_t integer(const char* what, int64_t low, int64_t high) {
    const c10::IValue& field = next(what);
    require(field.isInt() && low <= field.toInt() && field.toInt() <= high, what);
    return field.toInt();
  }

  template <typename Enum>
  Enum choice(const char* what, Enum last) {
    return static_cast<Enum>(integer(what, 0, static_cast<int64_t>(last)));
  }

  bool flag(const char* what) {
    const c10::IValue& field = next(what);
    require(field.isBool(), what);
    return field.toBool();
  }

  std::string text(const char* what) {
    const c10::IValue& field = next(what);
    require(field.isString(), what);
    return field.toStringRef();
  }

  at::Tensor vector(const char* what, at::ScalarType dtype) {
    const c10::IValue& field = next(what);
    require(field.isTensor() && field.toTensor().defined() && field.toTensor().dim() == 1 &&
                field.toTensor().scalar_type() == dtype &&
                field.toTensor().layout() == at::kStrided,
            what);
    return field.toTensor();
  }

 private:
  c10::ArrayRef<c10::IValue> rest_;
};

c10::IValue tuple_of(std::vector<c10::IValue> fields) {
  return c10::ivalue::Tuple::create(std::move(fields));
}

at::ScalarType dtype_named(const std::string& name) {
#define TENSORARRAY_MATCH(_, dtype)                \
  if (dtype_name(at::ScalarType::dtype) == name) { \
    return at::ScalarType::dtype;                  \
  }
  AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(TENSORARRAY_MATCH)
#undef TENSORARRAY_MATCH
  C10_THROW_ERROR(ValueError, c10::str("its dtype, ", name, ", is not one of this torch's"));
}

// Values are saved as bytes, which every serializer takes whatever their dtype.
at::Tensor typed(const at::Tensor& bytes, const ElementSpec& spec) {
  const at::ScalarType dtype = spec.dtype.value_or(at::kByte);
  require(bytes.numel() % at::elementSize(dtype) == 0, "data");
  if (bytes.numel() == 0) {
    return at::empty({0}, bytes.options().dtype(dtype));
  }
  return (bytes.storage_offset() == 0 ? bytes.contiguous() : bytes.clone()).view(dtype);
}

// Returns the data, and sets the layout to [slot, has a value, rank, *shape] for each slot.
at::Tensor pack_slots(const Call& call, const SlotStorage& storage, const ElementSpec& spec,
                      int64_t length, at::Tensor& layout_tensor) {
  std::vector<int64_t> layout;
  std::vector<at::Tensor> values;
  int64_t numel = 0;
  for (int64_t slot = 0; slot < length; ++slot) {
    const at::Tensor& value = storage.value(call, slot);
    if (const auto shape = value.defined() ? value.sizes() : storage.written_shape(slot)) {
      layout.insert(layout.end(), {slot, value.defined(), static_cast<int64_t>(shape->size())});
      layout.insert(layout.end(), shape->begin(), shape->end());
    }
    if (value.defined()) {
      TORCH_CHECK_TYPE(!value.key_set().has(c10::DispatchKey::Python), call,
                       "invalid argument: index ", slot,
                       " holds a tensor subclass, which would come back as a plain tensor");
      values.push_back(value.detach());
      numel += value.numel();
    }
  }
  at::Tensor data = at::empty(
      {numel},
      at::TensorOptions(spec.dtype.value_or(at::kByte)).device(spec.device.value_or(at::kCPU)));
  int64_t offset = 0;
  for (const at::Tensor& value : values) {
    data.narrow(0, offset, value.numel()).view(value.sizes()).copy_(value);
    offset += value.numel();
  }
  layout_tensor = at::tensor(layout, at::kLong);
  return data.view(at::kByte);
}

void unpack_slots(const Call& call, SlotStorage& storage, const ElementSpec& spec,
                  const Ledger& ledger, at::IntArrayRef layout, const at::Tensor& data) {
  int64_t offset = 0;
  for (int64_t previous = -1; !layout.empty();) {
    require(layout.size() >= 3 && static_cast<uint64_t>(layout[2]) <= layout.size() - 3, "layout");
    const int64_t slot = layout[0];
    const bool has_value = layout[1] != 0;
    const at::IntArrayRef shape = layout.slice(3, layout[2]);
    layout = layout.slice(3 + shape.size());
    require(std::exchange(previous, slot) < slot && slot < ledger.length(), "layout");
    require(std::all_of(shape.begin(), shape.end(), [](int64_t n) { return n >= 0; }), "layout");
    ElementSpec{spec.dtype, spec.device, at::DimVector(shape)}.validate(call);

    const SlotState state = ledger.state(slot);
    if (ledger.rewrite() != Rewrite::Sum) {
      ElementSpec(spec).admit_shape(call, shape);
      require(state != SlotState::Empty && has_value == (state != SlotState::Cleared), "layout");
    }
    if (!has_value) {
      storage.set_zeros(slot, shape);
      continue;
    }
    const int64_t numel = c10::multiply_integers(shape);
    require(spec.dtype && spec.device && numel <= data.numel() - offset, "data");
    storage.set_value(slot, data.narrow(0, offset, numel).view(shape).clone());
    offset += numel;
  }
  require(offset == data.numel(), "data");
  for (int64_t slot = 0; slot < ledger.touched(); ++slot) {
    require(ledger.state(slot) != SlotState::Written || storage.value(call, slot).defined(),
            "layout");
  }
}

// Returns the data, and sets `layout` to [columns, *lengths, *cells].
at::Tensor pack_block(const Block& block, const ElementSpec& spec, at::Tensor& layout) {
  layout = at::cat({at::tensor(block.columns(), at::kLong), block.lengths.cpu(),
                    block.cells.to(at::kCPU, at::kLong).view(-1)});
  if (!spec.dtype || !spec.device) {  // Nothing is written yet.
    return at::empty({0}, at::dtype(at::kByte).device(spec.device.value_or(at::kCPU)));
  }
  return block.values.detach().clone().view(-1).view(at::kByte);
}

Block unpack_block(const Call& call, const ElementSpec& spec, int64_t size,
                   const at::Tensor& layout, const at::Tensor& data) {
  require(spec.knows_shape() && !layout.is_meta(), "element shape");
  const at::DimVector shape = stacked_shape(*spec.shape, size);
  ElementSpec{spec.dtype, spec.device, shape}.validate(call);
  const int64_t columns = layout[0].item<int64_t>();
  require(0 <= columns && columns < layout.numel() && layout.numel() == 1 + columns * (size + 1),
          "layout");
  const at::Tensor lengths = layout.narrow(0, 1, columns);
  const at::Tensor cells = layout.slice(0, 1 + columns).reshape({size, columns});
  require(lengths.clamp(0, size).equal(lengths) &&
              cells.clamp(0, static_cast<int>(SlotState::Cleared)).equal(cells),
          "layout");
  const bool has_data = spec.dtype && spec.device;
  require(data.numel() == (has_data ? c10::multiply_integers(shape) : 0), "data");
  const Block block{has_data ? data.view(shape) : zeros_of(shape, spec.options()),
                    cells.to(at::kInt), lengths};
  require(is_consistent(block), "layout");
  return block;
}

}  // namespace

c10::IValue TensorArray::save() {
  const Operation call(*this, "__getstate__", Operation::kOpenOrClosed);
  std::vector<uint8_t> states(ledger_.touched());
  for (int64_t slot = 0; slot < ledger_.touched(); ++slot) {
    states[slot] = static_cast<uint8_t>(ledger_.state(slot));
  }
  at::Tensor layout;
  at::Tensor data;
  if (storage_ && !contiguous_) {
    data = pack_slots(call, slot_storage(), spec_, ledger_.length(), layout);
  } else if (storage_ && block_storage(call).is_allocated()) {
    data = pack_block(block_storage(call).contents(call, ledger_.size()), spec_, layout);
  } else {
    data = pack_slots(call, SlotStorage(), spec_, 0, layout);
  }

  std::vector<c10::IValue> gradients;
  for (const auto& [source, gradient] : gradients_) {
    gradients.push_back(
        tuple_of({source, static_cast<int64_t>(gradient.role),
                  tap_ && tap_->target() == gradient.array, gradient.array->save()}));
  }
  return tuple_of({
      kFormatVersion,
      name_,
      clear_after_read_,
      contiguous_,
      spec_.dtype ? c10::IValue(dtype_name(*spec_.dtype)) : c10::IValue(),
      spec_.shape ? tuple_of(std::vector<c10::IValue>(spec_.shape->begin(), spec_.shape->end()))
                  : c10::IValue(),
      spec_.identical_shapes,
      spec_.device.has_value(),
      static_cast<int64_t>(ledger_.growth()),
      static_cast<int64_t>(ledger_.rewrite()),
      ledger_.size(),
      ledger_.length(),
      storage_ == nullptr,
      at::tensor(states, at::kByte),
      layout,
      data,
      tuple_of(std::move(gradients)),
  });
}

TensorArray::Handle TensorArray::parse_state(const c10::IValue& state, bool is_nested) {
  Fields fields(state, "list of fields");
  const int64_t version = fields.integer("format version", 1, INT64_MAX);
  TORCH_CHECK_VALUE(version <= kFormatVersion, "its format version is ", version,
                    ", newer than this release's ", kFormatVersion, "; upgrade torch_tensorarray");
  Options options;
  options.name = fields.text("name");
  options.clear_after_read = fields.flag("clear_after_read");
  options.contiguous = fields.flag("contiguous");
  if (!fields.none()) {
    options.dtype = dtype_named(fields.text("dtype"));
  }
  if (!fields.none()) {
    options.element_shape.emplace();
    for (Fields shape(fields.next("element shape"), "element shape"); !shape.empty();) {
      options.element_shape->push_back(shape.integer("element shape", -1, INT64_MAX));
    }
  }
  options.identical_element_shapes = fields.flag("identical_element_shapes");
  const bool knows_device = fields.flag("device");
  const Growth growth = fields.choice("growth", Growth::StoppedByGrad);
  const Rewrite rewrite = fields.choice("overwrite", Rewrite::Sum);
  require(rewrite == Rewrite::Sum || !is_nested, "gradient array");
  require(rewrite == Rewrite::Refuse || !options.contiguous, "overwrite");
  const int64_t size = fields.integer("size", 0, kMaxSlots);
  const int64_t length = fields.integer("length", 0, size);
  const bool closed = fields.flag("closed");
  const at::Tensor states = fields.vector("slot states", at::kByte);
  const at::Tensor layout = fields.vector("layout", at::kLong);
  const at::Tensor data = fields.vector("data", at::kByte);

  Handle array = c10::make_intrusive<TensorArray>(std::move(options));
  const Call call{"__setstate__", array->name_};
  if (knows_device) {
    array->spec_.device = data.device();  // So that map_location applies.
  }
  array->ledger_ = Ledger(size, growth, rewrite);
  array->ledger_.extend(size, length);
  require(states.numel() <= size && (length <= states.numel() || rewrite == Rewrite::Sum),
          "slot states");
  int64_t slot = 0;
  for (const int64_t number : parse_integers(call, "slot states", states)) {
    require(number <= static_cast<int64_t>(SlotState::Cleared), "slot states");
    array->ledger_.set_state(slot++, static_cast<SlotState>(number));
  }
  if (!array->contiguous_) {
    unpack_slots(call, array->slot_storage(), array->spec_, array->ledger_,
                 parse_integers(call, "layout", layout), typed(data, array->spec_));
  } else if (layout.numel() > 0) {
    array->block_storage(call).assign(
        call, unpack_block(call, array->spec_, size, layout, typed(data, array->spec_)));
  } else {
    require(length == 0 && data.numel() == 0, "layout");
  }

  for (Fields gradients(fields.next("gradients"), "gradients"); !gradients.empty();) {
    require(!array->is_gradient() && !closed, "gradients");
    Fields entry(gradients.next("gradients"), "gradients");
    GradientArray& gradient = array->gradients_[entry.text("gradient source")];
    gradient.role = entry.choice("gradient role", Role::Retained);
    const bool is_target = entry.flag("gradient target");
    gradient.array = parse_state(entry.next("gradient array"), /*is_nested=*/true);
    if (is_target) {
      require(gradient.role == Role::Retained, "gradient target");
      array->describe_slots_to(*gradient.array, slot_range(0, length));
      array->tap_ = std::make_shared<GradientTap>();
      array->tap_->send_to(gradient.array);
    }
  }
  require(fields.empty(), "list of fields");
  if (closed) {
    array->close();
  }
  return array;
}

TensorArray::Handle TensorArray::load(const c10::IValue& state) {
  const auto invalid = [](const c10::Error& cause) {
    return c10::str("TensorArray.__setstate__: invalid state: the saved array cannot be read: ",
                    cause.msg());
  };
  try {
    return parse_state(state, /*is_nested=*/false);
  } catch (const c10::ValueError& error) {
    C10_THROW_ERROR(Error, invalid(error));
  } catch (const c10::TypeError& error) {
    C10_THROW_ERROR(Error, invalid(error));
  }
}

}  // namespace tensorarray
