#pragma once

#include "array/block_storage.h"
#include "array/slot_storage.h"
#include "array/tensor_array.h"

namespace tensorarray {

// Shows an array to torch.compile, without the effects of a read. Holds the lock while it lives.
class Inspector {
 public:
  explicit Inspector(TensorArray& array)
      : array_(array), call_(array, "compile", TensorArray::Operation::kOpenOrClosed) {}

  const std::string& name() const { return array_.name_; }
  const ElementSpec& spec() const { return array_.spec_; }
  const Ledger& ledger() const { return array_.ledger_; }
  bool clears() const { return array_.clear_after_read_; }
  bool contiguous() const { return array_.contiguous_; }
  bool closed() const { return !array_.storage_; }
  // Whether a read does more than return a value: it is hooked, or it ends a sum.
  bool serves_gradients() const { return array_.tap_ || array_.is_gradient(); }

  // Of an open array in the default storage. Raises if the element was edited.
  const at::Tensor& value(int64_t slot) const { return array_.slot_storage().value(call_, slot); }

  // Of an array that has a block. Raises if a view was edited.
  Block contents() const {
    BlockStorage& storage = array_.block_storage(call_);
    if (!storage.is_allocated()) {
      storage.allocate({call_, Access::Read, spec(), ledger()});
    }
    return storage.contents(call_, ledger().size());
  }
  // Of an open array. Raises if its elements differ in shape.
  std::optional<at::IntArrayRef> common_shape() const { return array_.common_shape(call_); }
  bool has_block() const { return !closed() && contiguous() && spec().knows_shape(); }
  bool knows_length() const {
    return !has_block() || !array_.block_storage(call_).has_unlocated_writes();
  }

 private:
  TensorArray& array_;
  const TensorArray::Operation call_;
};

}  // namespace tensorarray
