// Calls an operator of torch's on views of a program's buffers.

#include <ATen/ScalarOps.h>

#include "loop/generators.h"
#include "loop/program.h"

namespace tensorarray::loop {
namespace {

// One tensor that slides along its buffer, since making a view at each step costs as much as a
// call.
class SlidingTensor {
 public:
  explicit SlidingTensor(const View& view) : view_(view) {}

  // Returns whether it had to become another tensor.
  bool move(const Frame& frame) {
    const Place& place = frame.places[view_.buffer];
    const bool is_new =
        !place.tensor.is_same(buffer_) ||
        !tensor_.sizes().equals(values_of(view_.sizes, frame.symbols)) ||
        (!view_.is_as_given && !tensor_.strides().equals(values_of(view_.strides, frame.symbols)));
    if (is_new) {
      buffer_ = place.tensor;
      tensor_ = frame.tensor_of(view_);
    } else if (!view_.is_as_given) {
      tensor_.unsafeGetTensorImpl()->set_storage_offset(buffer_.storage_offset() + place.offset +
                                                        frame.value_of(view_.offset));
    }
    return is_new;
  }

  const at::Tensor& tensor() const { return tensor_; }

 private:
  const View& view_;
  at::Tensor buffer_;
  at::Tensor tensor_;
};

void set_number(c10::IValue& argument, std::optional<size_t> item, int64_t value) {
  if (item) {
    argument = argument.toList().copy();  // Other runs share the first list.
    argument.toList().set(*item, value);
  } else if (argument.isTensor()) {
    argument = at::native::wrapped_scalar_tensor(value);
  } else {
    argument = value;
  }
}

c10::OperatorHandle find_operator(const c10::FunctionSchema& schema) {
  const auto op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  TORCH_CHECK(op && op->schema() == schema, "TensorArray.scan: invalid state: the loop calls ",
              schema, ", which has been removed or redefined since the step was traced");
  return *op;
}

// What another library's operator does is unknown. Ours draw only by running programs.
bool may_draw_numbers(const c10::OperatorHandle& op) {
  const auto library = op.operator_name().getNamespace();
  if (library == "aten" || library == "prims") {
    return op.hasTag(at::Tag::nondeterministic_seeded);
  }
  return library != "_tensorarray_internal";
}

void call_with_own_generators(const OperatorCall& call, const c10::OperatorHandle& op,
                              std::vector<c10::IValue>& stack, const Frame& frame) {
  const auto position = call.schema.argumentIndexWithName("generator");
  if (!position || op.operator_name().getNamespace() != "aten" || call.results.empty() ||
      !call.results[0]) {
    return lend_default_generators([&] { op.callBoxed(stack); });
  }
  if (stack[*position].isNone()) {
    stack[*position] = own_generator(frame.buffers[call.results[0]->buffer].device);
  }
  op.callBoxed(stack);
}

// The trace knows only the operator's fake implementation, which may be wrong. A copy would hide
// that: it converts dtypes, and would hand the next operator memory of another device.
void check_as_traced(const c10::FunctionSchema& schema, const c10::IValue& result,
                     const at::Tensor& traced) {
  TORCH_CHECK(result.isTensor() && result.toTensor().defined(),
              "TensorArray.scan: shape mismatch: ", schema.operator_name(), " gave no tensor, but ",
              traced.sizes(), " when traced");
  const at::Tensor& real = result.toTensor();
  TORCH_CHECK(real.sizes() == traced.sizes(),
              "TensorArray.scan: shape mismatch: ", schema.operator_name(), " gave ", real.sizes(),
              ", but ", traced.sizes(), " when traced");
  TORCH_CHECK(real.dtype() == traced.dtype(),
              "TensorArray.scan: dtype mismatch: ", schema.operator_name(), " gave ",
              real.scalar_type(), ", but ", traced.scalar_type(),
              " when traced; use compile=False");
  TORCH_CHECK(real.device() == traced.device(),
              "TensorArray.scan: device mismatch: ", schema.operator_name(), " gave a tensor on ",
              real.device(), ", but on ", traced.device(), " when traced; use compile=False");
}

}  // namespace

std::optional<size_t>& failed_call() {
  thread_local std::optional<size_t> number;
  return number;
}

struct BoundCall {
  explicit BoundCall(const OperatorCall& call)
      : op(find_operator(call.schema)), arguments(call.arguments), numbers(call.numbers.size()) {
    for (const OperatorCall::Input& input : call.inputs) {
      inputs.emplace_back(input.view);
      if (input.item) {
        arguments[input.argument] = call.arguments[input.argument].toList().copy();
      }
    }
    for (const std::optional<View>& result : call.results) {
      results.push_back(result ? std::optional(SlidingTensor(*result)) : std::nullopt);
    }
  }

  c10::OperatorHandle op;
  bool needs_own_generators = has_own_generators() && may_draw_numbers(op);
  std::vector<c10::IValue> arguments;
  std::vector<std::optional<int64_t>> numbers;  // Those that `arguments` has now.
  std::vector<SlidingTensor> inputs;
  std::vector<std::optional<SlidingTensor>> results;
  std::vector<c10::IValue> stack;
};

void OperatorCall::run(Frame& frame) const {
  if (!frame.calls[number]) {
    frame.calls[number] = std::make_shared<BoundCall>(*this);
  }
  BoundCall& bound = *frame.calls[number];
  for (size_t k = 0; k < numbers.size(); ++k) {
    const auto& [size, position, item] = numbers[k];
    if (const int64_t value = frame.value_of(size);
        std::exchange(bound.numbers[k], value) != value) {
      set_number(bound.arguments[position], item, value);
    }
  }
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (bound.inputs[k].move(frame)) {
      c10::IValue& argument = bound.arguments[inputs[k].argument];
      if (inputs[k].item) {
        argument.toList().set(*inputs[k].item, bound.inputs[k].tensor());
      } else {
        argument = bound.inputs[k].tensor();
      }
    }
  }
  std::vector<c10::IValue>& stack = bound.stack;
  stack.assign(bound.arguments.begin(), bound.arguments.end());
  try {
    if (bound.needs_own_generators) {
      call_with_own_generators(*this, bound.op, stack, frame);
    } else {
      bound.op.callBoxed(stack);
    }
  } catch (...) {
    failed_call() = number;
    throw;
  }
  size_t position = 0;
  for (size_t k = 0; k < stack.size() && !results.empty(); ++k) {
    for (const c10::IValue& result :
         stack[k].isList() ? stack[k].toListRef() : c10::ArrayRef(stack[k])) {
      if (std::optional<SlidingTensor>& target = bound.results.at(position++)) {
        target->move(frame);
        check_as_traced(schema, result, target->tensor());
        target->tensor().copy_(result.toTensor());
      }
    }
  }
  stack.clear();
}

}  // namespace tensorarray::loop
