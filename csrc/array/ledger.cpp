#include "array/ledger.h"

#include <algorithm>
#include <functional>
#include <optional>

#include "array/arguments.h"

namespace tensorarray {
namespace {

std::optional<int64_t> repeated_slot(c10::IntArrayRef slots) {
  if (std::adjacent_find(slots.begin(), slots.end(), std::greater_equal<>()) == slots.end()) {
    return std::nullopt;
  }
  std::vector<int64_t> sorted = slots.vec();
  std::sort(sorted.begin(), sorted.end());
  const auto repeat = std::adjacent_find(sorted.begin(), sorted.end());
  return repeat == sorted.end() ? std::nullopt : std::optional(*repeat);
}

}  // namespace

Fault Ledger::fault_at(Access access, SlotState state) const {
  const Fault fault = fault_of(access, state);
  const bool allowed = (rewrite_ == Rewrite::Replace && access == Access::Write) ||
                       (rewrite_ == Rewrite::Sum && fault == Fault::AlreadyWritten);
  return allowed ? Fault::None : fault;
}

void Ledger::check(const Call& call, Access access, c10::IntArrayRef slots) {
  const int64_t limit = access == Access::Write && grows() ? kMaxSlots : size_;
  int64_t end = touched();
  for (const int64_t slot : slots) {
    const Fault fault =
        slot < 0 || slot >= limit ? Fault::OutOfRange : fault_at(access, state(slot));
    if (fault != Fault::None) {
      fail(call, access, fault, slot);
    }
    end = std::max(end, slot + 1);
  }
  if (const Fault if_repeated = fault_at(access, state_after(access)); if_repeated != Fault::None) {
    if (const auto slot = repeated_slot(slots)) {
      fail(call, access, if_repeated, *slot);
    }
  }
  if (static_cast<size_t>(end) > states_.capacity()) {
    states_.reserve(std::max<size_t>(end, 2 * states_.capacity()));
  }
}

void Ledger::record(Access access, c10::IntArrayRef slots) noexcept {
  for (const int64_t slot : slots) {
    set_state(slot, state_after(access));
    if (access == Access::Write) {
      extend(slot + 1, slot + 1);
    }
  }
}

void Ledger::extend(int64_t size, int64_t length) {
  size_ = std::max(size_, size);
  length_ = std::max(length_, length);
}

void Ledger::set_state(int64_t slot, SlotState state) {
  if (slot >= touched()) {
    states_.resize(slot + 1, SlotState::Empty);
  }
  states_[slot] = state;
  has_read_slots_ |= state >= SlotState::Read;
}

std::vector<int64_t> Ledger::reopen_read_slots() {
  std::vector<int64_t> slots;
  for (int64_t slot = 0; has_read_slots_ && slot < touched(); ++slot) {
    if (states_[slot] >= SlotState::Read) {
      slots.push_back(slot);
      states_[slot] = SlotState::Empty;
    }
  }
  has_read_slots_ = false;
  return slots;
}

void Ledger::fail(const Call& call, Access access, Fault fault, int64_t slot, int64_t row) const {
  const std::string where =
      c10::str(call, "index ", slot, row < 0 ? "" : c10::str(" of row ", row));
  if (fault == Fault::OutOfRange) {
    const char* remedy = "";
    if (slot < 0) {
      remedy = "; only ta[i] takes a negative index, counted back from len(ta)";
    } else if (access == Access::Write && growth_ == Growth::StoppedByGrad) {
      remedy = "; grad() stopped the array from growing, which retain_grad() does not";
    } else if (access == Access::Write && rewrite_ != Rewrite::Sum) {
      remedy = "; pass dynamic_size=True to let the array grow";
    }
    C10_THROW_ERROR(IndexError, c10::str(where, " is out of range for size ", size_, remedy));
  }
  TORCH_CHECK(fault != Fault::NeverWritten, where,
              " was never written; write it first, or pass a full element_shape");
  TORCH_CHECK(fault != Fault::Cleared, where, " was cleared by an earlier read; read it with ta[i]",
              rewrite_ == Rewrite::Sum ? "" : ", or pass clear_after_read=False,",
              " to read it more than once");
  TORCH_CHECK(false, where,
              fault == Fault::AlreadyWritten ? " was already written" : " was already read",
              rewrite_ == Rewrite::Sum
                  ? ", which ends its sum"
                  : "; write to another slot, or pass overwrite=True to the default storage");
}

}  // namespace tensorarray
