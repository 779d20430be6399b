#include "autograd/block_history.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/gradient_blocks.h"
#include "autograd/modes.h"

namespace tensorarray {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;

// The cells that one read or write touched. Kept beside the saved tensors, not among them: it is
// small, and must not be offloaded, recomputed or freed.
struct Footprint : torch::CustomClassHolder {
  std::shared_ptr<GradientBlocks> gradients;
  Selection selection;  // Without its index and mask, which the user may edit.
  at::Tensor trail;     // If undefined, the slots are consecutive.
  size_t token_count = 0;
  c10::VariableVersion view_version{c10::VariableVersion::DISABLED};
  uint32_t view_version_when_read = 0;
};

c10::intrusive_ptr<Footprint> footprint_of(std::shared_ptr<GradientBlocks> gradients,
                                           const Selection& selection, const at::Tensor& trail,
                                           size_t token_count) {
  auto footprint = c10::make_intrusive<Footprint>();
  footprint->gradients = std::move(gradients);
  footprint->selection = {selection.first, selection.count, {}, {}, selection.is_stacked};
  footprint->trail = trail;
  footprint->token_count = token_count;
  return footprint;
}

void save(AutogradContext* context, c10::intrusive_ptr<Footprint> footprint) {
  context->set_materialize_grads(false);
  context->saved_data["footprint"] = c10::IValue::make_capsule(std::move(footprint));
}

const Footprint& saved(AutogradContext* context) {
  return static_cast<const Footprint&>(*context->saved_data["footprint"].toCapsule());
}

// On the block's device, so that the engine runs its node on the stream of the forward call.
at::Tensor new_token(const at::Tensor& beside) {
  return at::empty({0}, at::dtype(at::kFloat).device(beside.device()));
}

struct TensorArrayWrite : Function<TensorArrayWrite> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            at::TensorList /*earlier_tokens*/,
                            c10::intrusive_ptr<Footprint> footprint) {
    save(context, std::move(footprint));
    return new_token(rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list&) {
    const Footprint& cells = saved(context);
    variable_list result(cells.token_count + 2);
    cells.gradients->with_block(/*create=*/false, [&](const at::Tensor& block) {
      result[0] = at::empty(cells.selection.shape_in(block), block.options());
      if (cells.trail.defined()) {
        take_along_trail(block, cells.trail, result[0]);
      } else {
        result[0].copy_(cells.selection.view_of(block));
      }
    });
    return result;
  }
};

struct TensorArrayRead : Function<TensorArrayRead> {
  // `rows` is given by address so that autograd takes it for the result, and not for an input.
  static at::Tensor forward(AutogradContext* context, at::TensorList /*tokens*/, at::Tensor* rows,
                            c10::intrusive_ptr<Footprint> footprint) {
    save(context, std::move(footprint));
    return std::move(*rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Footprint& cells = saved(context);
    TORCH_CHECK(!cells.view_version.enabled() ||
                    cells.view_version.current_version() == cells.view_version_when_read,
                "TensorArray.backward: a view of a contiguous array was modified in place; "
                "edit a clone of it");
    if (const at::Tensor& gradient = gradients[0]; gradient.defined()) {
      const auto unsupported =
          at::kFunctorchWrappedTensors.add(c10::DispatchKey::Batched).add(c10::DispatchKey::Python);
      TORCH_CHECK(!(c10::GradMode::is_enabled() && gradient.requires_grad()) &&
                      (gradient.key_set() & unsupported).empty() && !has_tangent(gradient),
                  "TensorArray.backward: a contiguous array has no double backward and no batched "
                  "gradients; use the default storage (contiguous=False)");
      const c10::NoGradGuard no_grad;
      // ATen can add a sparse tensor at the wrong place of a view that has an offset.
      const at::Tensor dense = gradient.to_dense();
      cells.gradients->with_block(/*create=*/true, [&](const at::Tensor& block) {
        if (cells.trail.defined()) {
          add_along_trail(block, cells.trail, dense);
        } else {
          cells.selection.view_of(block).add_(dense);
        }
      });
    }
    return variable_list(cells.token_count + 2);
  }
};

struct TensorArrayLink : Function<TensorArrayLink> {
  static at::Tensor forward(AutogradContext* context, at::TensorList tokens) {
    context->set_materialize_grads(false);
    context->saved_data["count"] = static_cast<int64_t>(tokens.size());
    return new_token(tokens.front());
  }

  static variable_list backward(AutogradContext* context, const variable_list&) {
    return variable_list(context->saved_data["count"].toInt());
  }
};

}  // namespace

bool BlockHistory::is_recording() const {
  return gradients_ && c10::GradMode::is_enabled();
}

void BlockHistory::record_write(const at::Tensor& block, const at::Tensor& rows,
                                const Selection& selection, const at::Tensor& trail,
                                at::IntArrayRef slots) {
  if (!gradients_) {
    gradients_ = std::make_shared<GradientBlocks>();
  }
  gradients_->fit(block);
  const bool is_chained = slots.empty() && token_of_unlocated_writes_.defined();
  const at::TensorList earlier(&token_of_unlocated_writes_, is_chained ? 1 : 0);
  const at::Tensor token = TensorArrayWrite::apply(
      rows, earlier, footprint_of(gradients_, selection, trail, earlier.size()));
  if (slots.empty()) {
    token_of_unlocated_writes_ = token;
    return;
  }
  for (const int64_t slot : slots) {
    token_of_slot_.resize(std::max<size_t>(token_of_slot_.size(), slot + 1));
    token_of_slot_[slot] = token;
  }
  unlinked_tokens_.push_back(token);
}

const at::Tensor& BlockHistory::token_of_located_writes() {
  if (!unlinked_tokens_.empty()) {
    if (token_of_linked_writes_.defined()) {
      unlinked_tokens_.push_back(token_of_linked_writes_);
    }
    token_of_linked_writes_ = TensorArrayLink::apply(at::TensorList(unlinked_tokens_));
    unlinked_tokens_.clear();
  }
  return token_of_linked_writes_;
}

// As with a list, backward should not enter the history of a slot that was not read: that part of
// the graph may be freed, or have an infinite derivative.
std::vector<at::Tensor> BlockHistory::tokens_for(const Selection& selection,
                                                 at::IntArrayRef slots) {
  std::vector<at::Tensor> tokens;
  const auto add = [&](const at::Tensor& token) {
    if (token.defined() && (tokens.empty() || !tokens.back().is_same(token))) {
      tokens.push_back(token);
    }
  };
  const auto known = static_cast<int64_t>(token_of_slot_.size());
  const bool covers_all =
      !selection.index.defined() && selection.first == 0 && selection.count >= known;
  if (slots.empty() || covers_all) {
    add(token_of_located_writes());
  } else {
    for (const int64_t slot : slots) {
      add(slot < known ? token_of_slot_[slot] : at::Tensor());
    }
  }
  add(token_of_unlocated_writes_);
  return tokens;
}

at::Tensor BlockHistory::record_read(const at::Tensor& block, at::Tensor rows,
                                     const Selection& selection, const at::Tensor& trail,
                                     at::IntArrayRef slots) {
  const std::vector<at::Tensor> tokens = tokens_for(selection, slots);
  if (tokens.empty()) {
    return rows;
  }
  gradients_->fit(block);
  const auto footprint = footprint_of(gradients_, selection, trail, tokens.size());
  if (rows.is_alias_of(block)) {
    footprint->view_version = block.unsafeGetTensorImpl()->version_counter();
    footprint->view_version_when_read = footprint->view_version.current_version();
  }
  return TensorArrayRead::apply(at::TensorList(tokens), &rows, footprint);
}

}  // namespace tensorarray
