#include "autograd/gradient_blocks.h"

#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/engine.h>

#include "cuda/launchers.h"

namespace tensorarray {

void GradientBlocks::fit(const at::Tensor& values) {
  const std::lock_guard lock(mutex_);
  shape_ = values.sizes();
  options_ = values.options();
}

// The engine orders streams only along edges that carry a tensor, and tokens carry none.
void GradientBlocks::follow_last_stream(Pass& pass) {
  if (pass.block.is_cpu()) {
    return;
  }
  const at::Device device = pass.block.device();
  const c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  if (pass.last_stream && *pass.last_stream != current) {
    c10::Event event(device.type());
    event.record(*pass.last_stream);
    event.block(current);
    cuda::record_current_stream(pass.block);
  }
  pass.last_stream = current;
}

void GradientBlocks::with_block(bool create, const std::function<void(const at::Tensor&)>& use) {
  const std::lock_guard lock(mutex_);
  const int pass_id = torch::autograd::get_current_graph_task_id();
  const auto found = passes_.find(pass_id);
  std::shared_ptr<Pass> pass = found == passes_.end() ? nullptr : found->second.lock();
  if (!pass) {
    if (!create) {
      return;
    }
    for (auto entry = passes_.begin(); entry != passes_.end();) {
      entry = entry->second.expired() ? passes_.erase(entry) : std::next(entry);
    }
    pass = std::make_shared<Pass>(Pass{at::zeros(shape_, options_), std::nullopt});
    // The callback is the owner, so the block also goes when the pass ends in an error.
    torch::autograd::Engine::get_default_engine().queue_callback([pass] { pass->block.reset(); });
    passes_[pass_id] = pass;
  }
  follow_last_stream(*pass);
  use(pass->block);
}

}  // namespace tensorarray
