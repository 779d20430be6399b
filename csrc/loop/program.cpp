#include "loop/program.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "loop/bound_kernels.h"

namespace tensorarray::loop {
namespace {

class BoundLaunch {
 public:
  BoundLaunch(const GeneratedKernel& kernel, const Run& run, int64_t count)
      : kernel_(kernel.loaded),
        layers_(kernel.has_independent_steps ? count : 1),
        words_{0, count} {
    for (const Operand& operand : kernel.operands) {
      const Place place(operand, run);
      TORCH_INTERNAL_ASSERT(place.buffer.device() == kernel_.device);
      words_.push_back(reinterpret_cast<int64_t>(place.address()));
      if (operand.is_whole_buffer) {
        words_.push_back(place.buffer.size(0));
      }
    }
  }

  void operator()(int64_t step) const {
    words_[0] = step;
    c10::SmallVector<void*, 64> arguments;
    for (int64_t& word : words_) {
      arguments.push_back(&word);
    }
    if constexpr (cuda::kBuilt) {
      cuda::launch(kernel_, layers_, arguments.data());
    }
  }

 private:
  cuda::LoadedKernel kernel_;
  unsigned layers_;
  mutable std::vector<int64_t> words_;
};

// One tensor that slides along its buffer, since making a view at each step costs as much as a
// call.
class SlidingTensor {
 public:
  SlidingTensor(const Operand& operand, const Run& run) : step_stride_(operand.step_stride) {
    const Place place(operand, run);
    offset_ = place.buffer.storage_offset() + place.offset;
    tensor_ = operand.is_whole_buffer
                  ? place.buffer.alias()
                  : place.buffer.as_strided(place.sizes, operand.strides, offset_);
  }

  const at::Tensor& at(int64_t step) const {
    tensor_.unsafeGetTensorImpl()->set_storage_offset(offset_ + step * step_stride_);
    return tensor_;
  }

 private:
  at::Tensor tensor_;
  int64_t offset_;
  int64_t step_stride_;
};

c10::OperatorHandle find_operator(const c10::FunctionSchema& schema) {
  const auto op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  TORCH_CHECK(op && op->schema() == schema, "TensorArray.scan: invalid state: the loop calls ",
              schema, ", which has been removed or redefined since the step was traced");
  return *op;
}

class BoundOperator {
 public:
  BoundOperator(const OperatorCall& call, const Run& run)
      : op_(find_operator(call.schema)), arguments_(call.arguments) {
    for (const auto& [operand, argument, item] : call.inputs) {
      const at::Tensor& tensor = inputs_.emplace_back(operand, run).at(0);
      if (item) {
        arguments_[argument] = arguments_[argument].toList().copy();
        arguments_[argument].toList().set(*item, tensor);
      } else {
        arguments_[argument] = tensor;
      }
    }
    for (const std::optional<Operand>& result : call.results) {
      results_.push_back(result ? std::optional(SlidingTensor(*result, run)) : std::nullopt);
    }
  }

  void operator()(int64_t step) const {
    for (const SlidingTensor& input : inputs_) {
      input.at(step);
    }
    stack_.assign(arguments_.begin(), arguments_.end());
    op_.callBoxed(stack_);
    size_t position = 0;
    for (size_t k = 0; k < stack_.size() && !results_.empty(); ++k) {
      for (const c10::IValue& result :
           stack_[k].isList() ? stack_[k].toListRef() : c10::ArrayRef(stack_[k])) {
        if (const std::optional<SlidingTensor>& place = results_.at(position++)) {
          const at::Tensor& target = place->at(step);
          TORCH_CHECK(result.toTensor().sizes() == target.sizes(),
                      "TensorArray.scan: shape mismatch: ", op_.operator_name(), " gave ",
                      result.toTensor().sizes(), ", but ", target.sizes(), " when traced");
          target.copy_(result.toTensor());
        }
      }
    }
  }

 private:
  c10::OperatorHandle op_;
  std::vector<c10::IValue> arguments_;
  std::vector<SlidingTensor> inputs_;
  std::vector<std::optional<SlidingTensor>> results_;
  mutable std::vector<c10::IValue> stack_;
};

bool is_true(const at::Tensor& flag) {
  return flag.is_cpu() ? *flag.const_data_ptr<bool>() : flag.item<bool>();
}

}  // namespace

std::optional<int64_t> Program::run(const std::vector<Window>& windows, int64_t count) const {
  // The program already holds its casts and its derivative.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Run run{windows, count};
  std::optional<int64_t> last_count;
  for (const Phase& phase : phases) {
    std::vector<std::variant<BoundKernels, BoundPanels, BoundLaunch, BoundOperator>> calls;
    cpu::Prefetcher prefetcher;
    cpu::Prefetcher* ahead = phase.per_step ? &prefetcher : nullptr;
    calls.reserve(phase.instructions.size());
    for (const Instruction& instruction : phase.instructions) {
      if (const auto* fused = std::get_if<FusedKernels>(&instruction)) {
        calls.emplace_back(BoundKernels(*fused, run, ahead));
      } else if (const auto* matmul = std::get_if<PanelMatmul>(&instruction)) {
        calls.emplace_back(BoundPanels(*matmul, run, ahead));
      } else if (const auto* kernel = std::get_if<GeneratedKernel>(&instruction)) {
        calls.emplace_back(BoundLaunch(*kernel, run, phase.per_step ? 1 : run.count));
      } else {
        calls.emplace_back(BoundOperator(std::get<OperatorCall>(instruction), run));
      }
    }
    const auto flag =
        goes_on && phase.per_step ? std::optional(SlidingTensor(*goes_on, run)) : std::nullopt;
    for (int64_t done = 0; done < (phase.per_step ? run.count : 1); ++done) {
      const int64_t step = descends && phase.per_step ? run.count - 1 - done : done;
      prefetcher.look_at(descends ? step - 1 : step + 1);
      for (const auto& call : calls) {
        std::visit([step](const auto& bound) { bound(step); }, call);
      }
      if (flag && !is_true(flag->at(step))) {
        last_count = run.count = done + 1;
      }
    }
  }
  return last_count;
}

}  // namespace tensorarray::loop
