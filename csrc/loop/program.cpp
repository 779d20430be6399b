#include "loop/program.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

namespace tensorarray::loop {
namespace {

struct Run {
  const std::vector<Window>& windows;
  int64_t count;
};

// An operand in the buffers of one run, at its first step.
struct Place {
  const at::Tensor& buffer;
  at::DimVector sizes;
  int64_t offset;

  Place(const Operand& operand, const Run& run)
      : buffer(run.windows.at(operand.buffer).buffer),
        sizes(at::IntArrayRef(operand.sizes)),
        offset(operand.offset + run.windows[operand.buffer].first_step * operand.step_stride) {
    int64_t last = offset + (run.count - 1) * operand.step_stride;
    for (size_t d = 0; d < sizes.size(); ++d) {
      last += (sizes[d] - 1) * operand.strides[d];
    }
    TORCH_INTERNAL_ASSERT(
        buffer.is_contiguous() && (c10::multiply_integers(sizes) == 0 || last < buffer.numel()),
        "an operand of a rolled loop lies outside its buffer");
    if (operand.stretched >= 0) {
      sizes[operand.stretched] *= run.count;
    }
  }

  char* address() const {
    return static_cast<char*>(buffer.data_ptr()) + offset * buffer.element_size();
  }
};

class BoundKernels {
 public:
  BoundKernels(const FusedKernels& fused, const Run& run, cpu::Prefetcher* prefetcher)
      : tile_rows_(fused.tile_rows), prefetcher_(prefetcher) {
    int64_t work_per_row = 1;
    for (const KernelCall& call : fused.calls) {
      Bound& bound = calls_.emplace_back(Bound{call.kernel});
      for (size_t k = 0; k < call.operands.size(); ++k) {
        const Operand& operand = call.operands[k];
        const Place place(operand, run);
        const int64_t item = place.buffer.element_size();
        const size_t last = operand.sizes.size() - 1;
        bound.arguments.operands[k] = {place.address(), operand.strides[last - 1],
                                       operand.strides[last]};
        bound.step_bytes[k] = operand.step_stride * item;
        bound.row_bytes[k] = call.is_matmul && k == 2 ? 0 : operand.strides[0] * item;
        if (prefetcher && operand.step_stride > 0) {
          prefetcher->add(place.address() - operand.offset % operand.step_stride * item,
                          bound.step_bytes[k]);
        }
        if (k == 0) {
          rows_ = place.sizes[0];
          bound.arguments.columns = place.sizes[last];
        } else if (k == 1) {
          bound.is_stack = last == 2;
          bound.arguments.rows = bound.is_stack ? place.sizes[1] : 1;
          bound.arguments.inner = place.sizes[last];
        }
      }
      const int64_t inner = bound.arguments.rows * bound.arguments.inner;
      work_per_row +=
          call.is_matmul ? bound.arguments.columns * inner / kMultiplyAddsPerElement : inner;
    }
    if (at::get_num_threads() > 1) {
      rows_per_thread_ = std::max<int64_t>(kElementsPerThread / work_per_row, 1);
    }
  }

  void operator()(int64_t step) const {
    if (rows_ / 2 < rows_per_thread_) {
      return run_rows(step, 0, rows_, prefetcher_);
    }
    at::parallel_for(0, rows_, rows_per_thread_,
                     [&](int64_t first, int64_t last) { run_rows(step, first, last, nullptr); });
  }

 private:
  // The least work that pays for waking a thread, and a multiply-add's share of an element's.
  static constexpr int64_t kElementsPerThread = 32768;
  static constexpr int64_t kMultiplyAddsPerElement = 6;
  static constexpr int64_t kPrefetchesPerCall = 2;

  struct Bound {
    cpu::Kernel kernel;
    cpu::KernelArguments arguments{};
    bool is_stack = false;
    int64_t step_bytes[cpu::kMaxOperands] = {};
    int64_t row_bytes[cpu::kMaxOperands] = {};
  };

  void run_rows(int64_t step, int64_t first, int64_t last, cpu::Prefetcher* prefetcher) const {
    for (int64_t row = first; row < last; row += tile_rows_) {
      for (const Bound& call : calls_) {
        const int64_t count = std::min(tile_rows_, last - row);
        cpu::KernelArguments arguments = call.arguments;
        arguments.rows = call.is_stack ? arguments.rows : count;
        arguments.prefetcher = prefetcher;
        for (int k = 0; k < cpu::kMaxOperands; ++k) {
          arguments.operands[k].data += step * call.step_bytes[k] + row * call.row_bytes[k];
        }
        if (prefetcher) {
          prefetcher->fetch(kPrefetchesPerCall);
        }
        call.kernel(arguments);
        for (int64_t matrix = 1; call.is_stack && matrix < count; ++matrix) {
          for (int k = 0; k < cpu::kMaxOperands; ++k) {
            arguments.operands[k].data += call.row_bytes[k];
          }
          call.kernel(arguments);
        }
      }
    }
  }

  std::vector<Bound> calls_;
  int64_t tile_rows_;
  cpu::Prefetcher* prefetcher_;
  int64_t rows_ = 0;
  int64_t rows_per_thread_ = INT64_MAX;
};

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

class BoundOperator {
 public:
  BoundOperator(const OperatorCall& call, const Run& run)
      : op_(call.op), arguments_(call.arguments) {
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
    std::vector<std::variant<BoundKernels, BoundLaunch, BoundOperator>> calls;
    cpu::Prefetcher prefetcher;
    calls.reserve(phase.instructions.size());
    for (const Instruction& instruction : phase.instructions) {
      if (const auto* fused = std::get_if<FusedKernels>(&instruction)) {
        calls.emplace_back(BoundKernels(*fused, run, phase.per_step ? &prefetcher : nullptr));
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
