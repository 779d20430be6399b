#pragma once

#include <c10/util/ArrayRef.h>

#include <vector>

#include "array/call.h"
#include "kernels/slot_state.h"

namespace tensorarray {

enum class Growth : uint8_t { Fixed, Dynamic, StoppedByGrad };

// What a write to a slot that is not empty does. A gradient array sums, until the slot is read.
enum class Rewrite : uint8_t { Refuse, Replace, Sum };

// Which slots exist, and what has happened to each. Holds no values.
//
// An operation calls `check`, which changes nothing that can be seen, does its work, and then
// calls `record`, which cannot fail.
class Ledger {
 public:
  Ledger(int64_t size, Growth growth, Rewrite rewrite)
      : size_(size), growth_(growth), rewrite_(rewrite) {}

  void check(const Call& call, Access access, c10::IntArrayRef slots);
  void record(Access access, c10::IntArrayRef slots) noexcept;

  // Raises the error for `fault` at `slot`. `row` is given by the per-row operations.
  [[noreturn]] void fail(const Call& call, Access access, Fault fault, int64_t slot,
                         int64_t row = -1) const;

  int64_t size() const { return size_; }
  int64_t length() const { return length_; }
  bool grows() const { return growth_ == Growth::Dynamic; }
  Growth growth() const { return growth_; }
  Rewrite rewrite() const { return rewrite_; }
  SlotState state(int64_t slot) const {
    return slot < touched() ? states_[slot] : SlotState::Empty;
  }
  // Slots from here on are empty.
  int64_t touched() const { return static_cast<int64_t>(states_.size()); }

  void set_growth(Growth growth) { growth_ = growth; }
  void extend(int64_t size, int64_t length);
  void set_state(int64_t slot, SlotState state);
  // Of a gradient array: empties the slots that were read, and returns them.
  std::vector<int64_t> reopen_read_slots();

 private:
  Fault fault_at(Access access, SlotState state) const;

  std::vector<SlotState> states_;
  bool has_read_slots_ = false;
  int64_t size_;
  int64_t length_ = 0;
  Growth growth_;
  Rewrite rewrite_;
};

}  // namespace tensorarray
