#pragma once

#include <cstdint>

namespace tensorarray {

constexpr int64_t kMaxSlots = int64_t{1} << 26;

// The life of a slot, shared by the host and the kernels. Saved arrays hold these numbers.
enum class SlotState : uint8_t { Empty = 0, Written = 1, Read = 2, Cleared = 3 };

enum class Fault : uint8_t { None, OutOfRange, AlreadyWritten, AlreadyRead, Cleared, NeverWritten };

enum class Access : uint8_t { Write, Read, ReadAndClear };

constexpr Fault fault_of(Access access, SlotState state) {
  if (access != Access::Write) {
    return state == SlotState::Cleared ? Fault::Cleared : Fault::None;
  }
  if (state == SlotState::Empty) {
    return Fault::None;
  }
  return state == SlotState::Written ? Fault::AlreadyWritten : Fault::AlreadyRead;
}

constexpr SlotState state_after(Access access) {
  if (access == Access::Write) {
    return SlotState::Written;
  }
  return access == Access::Read ? SlotState::Read : SlotState::Cleared;
}

}  // namespace tensorarray
