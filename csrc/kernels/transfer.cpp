#include "kernels/transfer.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>

#include <cstring>

#include "cuda/launchers.h"
#include "kernels/threads.h"

namespace tensorarray {
namespace {

template <typename T>
T* pointer(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

int64_t slot_numel(const at::Tensor& block) {
  return c10::multiply_integers(block.sizes().slice(1));
}

// Visits the selected cells in order, until `visit` returns false.
template <typename Visit>
void for_each_cell(const TransferPlan& plan, int64_t first_item, int64_t last_item, Visit visit) {
  for (int64_t item = first_item; item < last_item; ++item) {
    for (int64_t column = 0; column < plan.columns; ++column) {
      if (!visit(item * plan.columns + column, plan.slot(item, column), column)) {
        return;
      }
    }
  }
}

// Marks as it checks, so that a repeated index meets its own mark, and undoes that on a fault.
TransferFault check_and_mark(const TransferPlan& plan) {
  TransferFault found;
  c10::SmallVector<std::pair<int32_t*, int32_t>, 64> changed;
  const auto after = static_cast<int32_t>(state_after(plan.access));
  for_each_cell(plan, 0, plan.items, [&](int64_t, int64_t slot, int64_t column) {
    if (plan.is_masked(slot, column)) {
      return true;
    }
    int32_t* cell = plan.in_range(slot) ? plan.cells + slot * plan.columns + column : nullptr;
    const Fault fault = cell ? plan.fault_at(static_cast<SlotState>(*cell)) : Fault::OutOfRange;
    if (fault != Fault::None) {
      found = {fault, slot, column};
      return false;
    }
    if (*cell != after) {
      changed.emplace_back(cell, *cell);
      *cell = after;
    }
    return true;
  });
  for (size_t k = 0; found.fault != Fault::None && k < changed.size(); ++k) {
    *changed[k].first = changed[k].second;
  }
  return found;
}

void copy_cells(const TransferPlan& plan, int64_t first_item, int64_t last_item) {
  for_each_cell(plan, first_item, last_item, [&](int64_t position, int64_t slot, int64_t column) {
    char* dense = plan.dense + position * plan.cell_bytes;
    if (plan.is_masked(slot, column)) {
      if (plan.access != Access::Write) {
        std::memset(dense, 0, plan.cell_bytes);
      }
      return true;
    }
    char* cell = plan.block + (slot * plan.columns + column) * plan.cell_bytes;
    if (plan.access == Access::Write) {
      std::memcpy(cell, dense, plan.cell_bytes);
    } else {
      std::memcpy(dense, cell, plan.cell_bytes);
    }
    return true;
  });
}

TransferFault run_on_cpu(const TransferPlan& plan) {
  if (const TransferFault found = plan.cells ? check_and_mark(plan) : TransferFault();
      found.fault != Fault::None) {
    return found;
  }
  const bool raises_lengths = plan.cells && plan.access == Access::Write;
  for_each_cell(plan, 0, plan.trail || raises_lengths ? plan.items : 0,
                [&](int64_t position, int64_t slot, int64_t column) {
                  slot = plan.is_masked(slot, column) ? -1 : slot;
                  if (plan.trail) {
                    plan.trail[position] = slot;
                  }
                  if (raises_lengths) {
                    plan.lengths[column] = std::max(plan.lengths[column], slot + 1);
                  }
                  return true;
                });
  if (plan.dense) {
    constexpr int64_t kBytesPerThread = 1 << 18;
    parallel_for(0, plan.items, kBytesPerThread / (plan.columns * plan.cell_bytes) + 1,
                 [&](int64_t first, int64_t last) { copy_cells(plan, first, last); });
  }
  return {};
}

TransferFault run(const TransferPlan& plan, at::Device device) {
  if (plan.items == 0 || plan.columns == 0) {
    return {};
  }
  if (device.is_cpu()) {
    return run_on_cpu(plan);
  }
  cuda::transfer(plan, device);
  return {};
}

TransferPlan plan_for(const at::Tensor& values, int64_t columns, Access access,
                      const Selection& selection, const at::Tensor& dense) {
  const at::Tensor& index = selection.index;
  TransferPlan plan{};
  plan.access = access;
  plan.block = pointer<char>(values);
  plan.index = pointer<int64_t>(index);
  plan.first = selection.first;
  plan.item_stride = index.defined() ? index.stride(0) : 0;
  plan.column_stride = selection.is_per_row() ? index.stride(1) : 0;
  plan.mask = pointer<bool>(selection.mask);
  plan.mask_stride = plan.mask && selection.mask.numel() > 1;
  plan.size = values.size(0);
  plan.items = selection.count;
  plan.columns = columns;
  plan.cell_bytes = columns == 0 ? 0 : slot_numel(values) / columns * values.element_size();
  plan.dense = plan.cell_bytes > 0 ? pointer<char>(dense) : nullptr;
  return plan;
}

template <typename Number>
void add_on_cpu(const AddPlan& plan) {
  for (int64_t column = 0; column < plan.columns; ++column) {
    auto* sum = static_cast<Number*>(plan.block) +
                (plan.trail[column] * plan.columns + column) * plan.cell_numel;
    const auto* addend = static_cast<const Number*>(plan.dense) + column * plan.cell_numel;
#pragma omp simd
    for (int64_t k = 0; k < plan.cell_numel; ++k) {
      sum[k] += addend[k];
    }
  }
}

}  // namespace

TransferFault transfer(const Block& block, int64_t size, Access access, const Selection& selection,
                       const at::Tensor& dense, const at::Tensor& trail, CellRules rules) {
  TransferPlan plan = plan_for(block.values, block.columns(), access, selection, dense);
  plan.rules = rules;
  plan.size = size;
  plan.cells = pointer<int32_t>(block.cells);
  plan.lengths = pointer<int64_t>(block.lengths);
  plan.trail = pointer<int64_t>(trail);
  if (size == 0) {  // An empty tensor's pointer is null, which would turn the checks off.
    plan.cells = reinterpret_cast<int32_t*>(plan.lengths);
  }
  return run(plan, block.values.device());
}

void take_along_trail(const at::Tensor& gradients, const at::Tensor& trail,
                      const at::Tensor& dense) {
  run(plan_for(gradients, trail.size(1), Access::Read, Selection::of(trail), dense),
      gradients.device());
}

void clear_along_trail(const at::Tensor& gradients, const at::Tensor& trail) {
  const Selection selection = Selection::of(trail);
  const at::Tensor zeros = gradients.new_zeros(selection.shape_in(gradients));
  run(plan_for(gradients, trail.size(1), Access::Write, selection, zeros), gradients.device());
}

void add_along_trail(const at::Tensor& gradients, const at::Tensor& trail,
                     const at::Tensor& dense) {
  if (dense.numel() == 0) {
    return;
  }
  const int64_t columns = trail.size(1);
  if (trail.size(0) > 1) {  // Items may repeat a slot. ATen has a deterministic way, when asked.
    const at::Tensor cell_numbers = trail.mul(columns).add_(at::arange(columns, trail.options()));
    gradients.view({gradients.size(0) * columns, -1})
        .index_add_(0, cell_numbers.view(-1), dense.reshape({trail.numel(), -1}));
    return;
  }
  const auto real = [](const at::Tensor& t) { return t.is_complex() ? at::view_as_real(t) : t; };
  const at::Tensor addend = real(materialized(dense));
  const AddPlan plan{gradients.data_ptr(), addend.const_data_ptr(), trail.const_data_ptr<int64_t>(),
                     columns, addend.numel() / columns};
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, addend.scalar_type(),
                                  "TensorArray.read", [&] {
                                    if (gradients.is_cpu()) {
                                      add_on_cpu<scalar_t>(plan);
                                    } else {
                                      cuda::add(plan, addend.scalar_type(), gradients.device());
                                    }
                                  });
}

bool is_consistent(const Block& block) {
  const auto& [values, cells, lengths] = block;
  return values.dim() > 0 && lengths.dim() == 1 && lengths.scalar_type() == at::kLong &&
         cells.scalar_type() == at::kInt &&
         cells.sizes().equals({values.size(0), block.columns()}) &&
         (block.columns() == 1 || (values.dim() > 1 && block.columns() == values.size(1)));
}

at::Tensor materialized(const at::Tensor& value) {
  const bool is_lazy = value.is_conj() || value.is_neg() || value._is_zerotensor();
  if (!is_lazy && value.is_contiguous()) {
    return value;
  }
  const c10::NoGradGuard no_grad;
  return at::empty(value.sizes(), value.options()).copy_(value);
}

}  // namespace tensorarray
