#include "array/block_storage.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "array/arguments.h"
#include "autograd/modes.h"
#include "cuda/launchers.h"
#include "kernels/first_use.h"

namespace tensorarray {
namespace {

// The kernels work on memory, which these tensors do not have, or are more than.
void check_plain(const Call& call, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(
      !is_transformed_or_traced() &&
          (!tensor.defined() ||
           (!tensor.key_set().has(c10::DispatchKey::Python) &&
            (tensor.key_set() & at::kFunctorchWrappedTensors).empty() && !has_tangent(tensor))),
      call, "invalid argument: a contiguous array takes no tensor subclasses, ",
      "torch.func transforms or forward mode; use the default storage (contiguous=False)");
}

bool is_being_captured(const at::Tensor& values) {
  return cuda::is_capturing(values.device());
}

Selection select(const Call& call, at::IntArrayRef slots, at::Device device) {
  const auto is_gap = [](int64_t a, int64_t b) { return b != a + 1; };
  if (std::adjacent_find(slots.begin(), slots.end(), is_gap) == slots.end()) {
    return Selection::range(slots.front(), slots.size());
  }
  const at::Tensor index = at::tensor(slots, at::kLong);
  if (device.is_cpu()) {
    return Selection::of(index);
  }
  TORCH_CHECK(!cuda::is_capturing(device), call,
              "invalid state: a CUDA graph cannot capture a list of indices; pass a CUDA tensor");
  return Selection::of(index.pin_memory().to(device, at::kLong, /*non_blocking=*/true));
}

// Zeros, with the states of the slots that were read before there was a block.
Block new_block(const Request& request, int64_t capacity) {
  const at::TensorOptions options = request.spec.options();
  Block block{zeros_of(stacked_shape(*request.spec.shape, capacity), options),
              zeros_of({capacity, 1}, options.dtype(at::kInt)),
              zeros_of({1}, options.dtype(at::kLong))};
  std::vector<int32_t> states(request.ledger.touched());
  for (size_t slot = 0; slot < states.size(); ++slot) {
    states[slot] = static_cast<int32_t>(request.ledger.state(slot));
  }
  if (!states.empty()) {
    block.cells.view(-1).narrow(0, 0, states.size()).copy_(at::tensor(states, at::kInt));
  }
  return block;
}

at::Tensor padded(const at::Tensor& tensor, int64_t capacity) {
  at::Tensor larger = zeros_of(stacked_shape(tensor.sizes().slice(1), capacity), tensor.options());
  larger.narrow(0, 0, tensor.size(0)).copy_(tensor);
  return larger;
}

// A CUDA graph cannot widen the states later, so there it is done at once unless it is costly.
bool widens_early(const at::Tensor& values) {
  if (!values.is_cuda() || values.dim() < 2 || values.size(1) == 0) {
    return false;
  }
  const int64_t cell_bytes = values.size(0) * values.size(1) * sizeof(int32_t);
  return cell_bytes <= std::max<int64_t>(1 << 20, values.nbytes() / 32);
}

// The caching allocator must hear of each stream that uses memory which the user cannot reach.
void record_current_stream(const Block& block) {
  if (block.values.defined()) {
    cuda::record_current_stream({block.values, block.cells, block.lengths});
  }
}

at::Tensor new_trail(const Block& block, const Selection& selection, bool differentiable) {
  return differentiable && selection.index.defined()
             ? at::empty({selection.count, block.columns()}, block.lengths.options())
             : at::Tensor();
}

}  // namespace

void check_has_kernels(const Call& call, at::Device device) {
  TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda(), call,
                    "invalid argument: a contiguous array lives on the CPU or on CUDA, not on ",
                    device, "; use the default storage (contiguous=False)");
  const char* obstacle = obstacle_to_kernels(device);
  TORCH_CHECK(!obstacle, call, "a contiguous array on ", device, " needs its CUDA kernels, but ",
              obstacle);
}

void raise_if_faulty(const Request& request, const Selection& selection, TransferFault found) {
  if (found.fault != Fault::None) {
    parse_index(request.call, found.slot);
    request.ledger.fail(request.call, request.access, found.fault, found.slot,
                        selection.is_per_row() ? found.column : -1);
  }
}

void BlockStorage::check_unedited(const Call& call) const {
  TORCH_CHECK(!is_allocated() || block_.values._version() == version_, call,
              "a view of this contiguous array was modified in place; edit a clone of the view");
}

Block BlockStorage::prepared(const Request& request, int64_t size, bool per_row,
                             bool may_capture) const {
  check_unedited(request.call);
  record_current_stream(block_);
  const ElementSpec& spec = request.spec;
  Block block = block_;
  // Zeros that were read before the first element fix neither dtype nor device.
  const bool fits = is_allocated() &&
                    spec.dtype.value_or(block.values.scalar_type()) == block.values.scalar_type() &&
                    spec.device.value_or(block.values.device()) == block.values.device();
  const bool grows = fits && size > block.values.size(0);
  const bool widens = per_row && (!fits || block.columns() != (*spec.shape)[0]);
  if (fits && !grows && !widens) {
    is_in_cuda_graph_ = is_in_cuda_graph_ || is_being_captured(block.values);
    return block;
  }

  const at::Device device = fits ? block.values.device() : spec.options().device();
  check_has_kernels(request.call, device);
  TORCH_CHECK(may_capture || !(is_in_cuda_graph_ || cuda::is_capturing(device)), request.call,
              "invalid state: this call allocates, which it cannot during or after the capture of ",
              "a CUDA graph; give the array a fixed size, a dtype, a device and an element_shape, ",
              "and call lengths() before capturing per-row operations");
  const c10::InferenceMode normal_mode(false);  // An inference tensor has no version counter.
  // Selective checkpointing would hand the same "zeros" to the recomputation.
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  if (!fits) {
    block = new_block(request, std::max(size, is_allocated() ? block_.values.size(0) : 0));
    if (is_allocated()) {
      block.cells = padded(block_.cells, block.values.size(0)).to(device);
      block.lengths = block_.lengths.to(device);
    }
  } else if (grows) {
    const int64_t capacity = std::max(size, std::min(2 * block.values.size(0), kMaxSlots));
    block.values = padded(block.values, capacity);
    block.cells = padded(block.cells, capacity);
  }
  if ((per_row || widens_early(block.values)) && block.columns() != block.values.size(1)) {
    block.cells = block.cells.repeat({1, block.values.size(1)});
    block.lengths = block.lengths.repeat({block.values.size(1)});
  }
  return block;
}

void BlockStorage::commit(Block block) {
  block_ = std::move(block);
  version_ = block_.values._version();
}

void BlockStorage::allocate(const Request& request) {
  commit(prepared(request, request.ledger.size(), /*per_row=*/false, /*may_capture=*/true));
}

void BlockStorage::store(const Request& request, Selection selection, at::IntArrayRef slots,
                         at::Tensor rows, int64_t size) {
  if (rows.key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) {
    rows = rows.alias();  // Any operator unwraps a tensor that has outlived its transform.
  }
  for (const at::Tensor& tensor : {rows, selection.index, selection.mask}) {
    check_plain(request.call, tensor);
  }
  Block block = prepared(request, size, selection.is_per_row());
  selection.move_to(block.values.device());
  const bool differentiable = rows.requires_grad() && c10::GradMode::is_enabled();
  const at::Tensor trail = new_trail(block, selection, differentiable);
  raise_if_faulty(request, selection,
                  transfer(block, size, Access::Write, selection, materialized(rows), trail));
  commit(std::move(block));
  if (differentiable) {
    history_.record_write(block_.values, rows, selection, trail, slots);
  }
}

at::Tensor BlockStorage::load(const Request& request, Selection selection, at::IntArrayRef slots,
                              bool as_view) {
  check_plain(request.call, selection.index);
  const int64_t size = request.ledger.size();
  Block block = prepared(request, size, selection.is_per_row());
  selection.move_to(block.values.device());
  // Detached, a view shares the block's version counter and has no history of its own.
  at::Tensor rows = as_view ? selection.view_of(block.values).detach()
                            : at::empty(selection.shape_in(block.values), block.values.options());
  const at::Tensor trail = new_trail(block, selection, history_.is_recording());
  raise_if_faulty(
      request, selection,
      transfer(block, size, request.access, selection, as_view ? at::Tensor() : rows, trail));
  commit(std::move(block));
  return history_.is_recording()
             ? history_.record_read(block_.values, std::move(rows), selection, trail, slots)
             : rows;
}

void BlockStorage::write(const Request& request, int64_t slot, const at::Tensor& value) {
  check_has_kernels(request.call, value.device());
  store(request, Selection::range(slot, 1).as_element(), slot, value,
        std::max(slot + 1, request.ledger.size()));
}

void BlockStorage::write_stacked(const Request& request, at::IntArrayRef slots,
                                 const at::Tensor& rows) {
  check_has_kernels(request.call, rows.device());
  const int64_t end = *std::max_element(slots.begin(), slots.end()) + 1;
  store(request, select(request.call, slots, rows.device()), slots, rows,
        std::max(end, request.ledger.size()));
}

void BlockStorage::write_split(const Request& request, at::IntArrayRef slots,
                               const at::Tensor& value, at::IntArrayRef /*lengths*/) {
  write_stacked(request, slots, value.reshape(stacked_shape(*request.spec.shape, slots.size())));
}

void BlockStorage::write_unlocated(const Request& request, const Selection& selection,
                                   const at::Tensor& rows, int64_t size) {
  store(request, selection, {}, rows, size);
  has_unlocated_writes_ = true;
}

at::Tensor BlockStorage::read(const Request& request, int64_t slot) {
  const at::IntArrayRef shape = empty_slot_shape(request, slot);
  return is_allocated()
             ? load(request, Selection::range(slot, 1).as_element(), slot, /*as_view=*/false)
             : zeros_of(shape, request.spec.options());
}

at::Tensor BlockStorage::read_stacked(const Request& request, at::IntArrayRef slots, int64_t dim,
                                      bool as_view) {
  const at::IntArrayRef shape = empty_slot_shape(request, slots.front());
  dim = wrap_dim(request.call, dim, shape.size() + 1);
  if (!is_allocated()) {
    return zeros_of(stacked_shape(shape, slots.size(), dim), request.spec.options());
  }
  const at::Tensor rows =
      load(request, select(request.call, slots, block_.values.device()), slots, as_view);
  return dim == 0 ? rows : rows.movedim(0, dim);
}

at::Tensor BlockStorage::read_concatenated(const Request& request, at::IntArrayRef slots,
                                           std::vector<int64_t>& lengths) {
  const at::IntArrayRef shape = empty_slot_shape(request, slots.front());
  check_concatenable(request.call, shape);
  lengths.assign(slots.size(), shape[0]);
  return read_stacked(request, slots, 0, /*as_view=*/true).flatten(0, 1);
}

at::Tensor BlockStorage::read_unlocated(const Request& request, const Selection& selection) {
  return load(request, selection, {}, /*as_view=*/false);
}

at::Tensor BlockStorage::row_lengths(const Request& request) {
  commit(prepared(request, request.ledger.size(), /*per_row=*/true));
  return block_.lengths.clone();
}

at::Tensor BlockStorage::plus_length(const at::Tensor& index) const {
  if (!is_allocated() || block_.columns() == 0 || block_.lengths.device() != index.device()) {
    return index;  // Nothing is written.
  }
  return index.add(block_.lengths.max());
}

at::Tensor BlockStorage::counted_back(const at::Tensor& index) const {
  return at::where(index.lt(0), plus_length(index), index);
}

int64_t BlockStorage::unlocated_length(const Call& call) const {
  if (!has_unlocated_writes_ || block_.columns() == 0) {
    return 0;
  }
  TORCH_CHECK(!is_being_captured(block_.values), call,
              "invalid state: after a write at a CUDA index, len(ta) is on the device, and a CUDA ",
              "graph cannot wait for it; use lengths(), or indices that are not negative");
  return block_.lengths.max().item<int64_t>();
}

Block BlockStorage::contents(const Call& call, int64_t size) const {
  check_unedited(call);
  record_current_stream(block_);
  is_in_cuda_graph_ = is_in_cuda_graph_ || is_being_captured(block_.values);
  at::Tensor values = block_.values.narrow(0, 0, size).detach();
  if (history_.is_recording()) {
    values =
        history_.record_read(block_.values, std::move(values), Selection::range(0, size), {}, {});
  }
  return {values, block_.cells.narrow(0, 0, size).clone(), block_.lengths.clone()};
}

void BlockStorage::assign(const Call& call, const Block& contents) {
  check_has_kernels(call, contents.values.device());
  check_plain(call, contents.values);
  TORCH_CHECK(!is_in_cuda_graph_, call,
              "invalid state: a rolled loop replaces the array's memory, which a CUDA graph holds");
  const at::Tensor& values = contents.values;
  BlockHistory history;
  if (values.requires_grad() && c10::GradMode::is_enabled() && values.numel() > 0) {
    // The gradient of a cell that is empty now belongs to whatever is written there later.
    const at::Tensor is_taken = contents.cells.ne(static_cast<int>(SlotState::Empty)).unsqueeze(2);
    const at::Tensor taken =
        at::where(is_taken, values.reshape({values.size(0), contents.columns(), -1}), 0);
    history.record_write(values, taken.view(values.sizes()), Selection::range(0, values.size(0)),
                         {}, {});
  }
  const c10::InferenceMode normal_mode(false);
  const auto copy = [&](const at::Tensor& tensor) {
    return at::empty(tensor.sizes(), tensor.options().device(values.device()))
        .copy_(tensor.detach());
  };
  commit({copy(values), copy(contents.cells), copy(contents.lengths)});
  history_ = std::move(history);
  has_unlocated_writes_ = true;
}

void BlockStorage::assign_leading(const Request& request, const Block& leading, int64_t size) {
  check_plain(request.call, leading.values);
  const Block block = prepared(request, size, /*per_row=*/leading.columns() != 1);
  const int64_t count = leading.values.size(0);
  const c10::NoGradGuard no_grad;
  block.values.variable_data().narrow(0, 0, count).copy_(leading.values);  // Leaves its version.
  block.cells.narrow(0, 0, count).copy_(leading.cells);
  block.lengths.copy_(leading.lengths);
  commit(block);
  has_unlocated_writes_ = true;
}

std::unique_ptr<Storage> BlockStorage::converted(const Call& call, const Convert& convert) const {
  auto copy = std::make_unique<BlockStorage>();
  if (is_allocated()) {
    const Block own = contents(call, block_.values.size(0));
    copy->assign(call, {convert(own.values), convert(own.cells), convert(own.lengths)});
    copy->has_unlocated_writes_ = has_unlocated_writes_;
  }
  return copy;
}

}  // namespace tensorarray
