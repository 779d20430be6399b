#pragma once

// What one launch of the transfer kernel does, and the arithmetic that CPU and CUDA share.

#include <cstdint>

#include "kernels/slot_state.h"

namespace tensorarray {

// Where the default storage differs from a contiguous array, when a rolled loop carries it.
struct CellRules {
  bool overwrites = false;
  bool has_zeros = true;  // Whether an empty cell can be read.
};

// A block is [size, columns, cell_bytes]: each slot is one cell, or one cell for each row. A
// transfer moves `items` slots' worth of cells between the block and `dense`.
struct TransferPlan {
  Access access;
  CellRules rules;
  char* block;
  char* dense;       // [items, columns, cell_bytes]. Null to check and mark without copying.
  int32_t* cells;    // [size, columns] of SlotState. Null for a block that keeps no states.
  int64_t* lengths;  // [columns]. Raised by writes, if there are cells.
  int64_t* trail;    // [items, columns]. If given, receives each cell's slot, or -1 if masked.

  const int64_t* index;  // Null for the slots first, first + 1, ...
  int64_t first;
  int64_t item_stride;
  int64_t column_stride;
  const bool* mask;  // [columns], or null.
  int64_t mask_stride;

  int64_t size;
  int64_t items;
  int64_t columns;
  int64_t cell_bytes;

  constexpr int64_t slot(int64_t item, int64_t column) const {
    return index ? index[item * item_stride + column * column_stride] : first + item;
  }

  // A masked cell is not checked, not written, and reads as zeros. Without states, the index is
  // the trail of an earlier transfer.
  constexpr bool is_masked(int64_t slot, int64_t column) const {
    return (mask && !mask[column * mask_stride]) || (!cells && slot < 0);
  }

  constexpr Fault fault_at(SlotState state) const {
    if (access == Access::Write) {
      return rules.overwrites ? Fault::None : fault_of(access, state);
    }
    const bool is_missing = state == SlotState::Empty && !rules.has_zeros;
    return is_missing ? Fault::NeverWritten : fault_of(access, state);
  }

  constexpr bool in_range(int64_t slot) const { return 0 <= slot && slot < size; }
};

// Adds `dense`, which is [columns, cell_numel], into the cells of a block that `trail` names.
// No two columns share a cell, so the sum needs no atomics and is deterministic.
struct AddPlan {
  void* block;
  const void* dense;
  const int64_t* trail;
  int64_t columns;
  int64_t cell_numel;
};

}  // namespace tensorarray
