#pragma once

#include "array/storage.h"

namespace tensorarray {

// Set while a compiled graph's calls are replayed. The graph has computed their results, so only
// their checks and their effects on the array are wanted.
extern thread_local bool results_are_discarded;

// The default storage: each slot refers to the tensor that was written, as a list does.
//
// It adds no autograd node, so every kind of derivative works and backward stays linear. A slot
// remembers its tensor's version, which is how an in-place edit is caught.
class SlotStorage final : public Storage {
 public:
  void write(const Request& request, int64_t slot, const at::Tensor& value) override;
  void write_stacked(const Request& request, at::IntArrayRef slots,
                     const at::Tensor& rows) override;
  void write_split(const Request& request, at::IntArrayRef slots, const at::Tensor& value,
                   at::IntArrayRef lengths) override;
  at::Tensor read(const Request& request, int64_t slot) override;
  at::Tensor read_stacked(const Request& request, at::IntArrayRef slots, int64_t dim,
                          bool as_view) override;
  at::Tensor read_concatenated(const Request& request, at::IntArrayRef slots,
                               std::vector<int64_t>& lengths) override;
  std::optional<at::IntArrayRef> written_shape(int64_t slot) const override;
  std::unique_ptr<Storage> converted(const Call& call, const Convert& convert) const override;

  // The tensor in `slot`, undefined if there is none. Raises if it was edited.
  const at::Tensor& value(const Call& call, int64_t slot) const;
  void set_value(int64_t slot, const at::Tensor& value);
  // Makes `slot` read as zeros of `shape`, at no cost in memory.
  void set_zeros(int64_t slot, at::IntArrayRef shape);

 private:
  struct Slot {
    at::Tensor value;
    int64_t version = 0;
    std::shared_ptr<const at::DimVector> shape;  // Shared between equal neighbours.
  };

  std::shared_ptr<const at::DimVector> shared_shape(at::IntArrayRef shape);
  Slot holding(const at::Tensor& value);
  Slot& allocated(int64_t slot);
  Slot after_write(const Request& request, const Slot& before, int64_t slot,
                   const at::Tensor& value);
  void write_each(const Request& request, at::IntArrayRef slots, at::TensorList values);
  at::Tensor value_or_zeros(const Request& request, int64_t slot) const;
  std::vector<at::Tensor> values_or_zeros(const Request& request, at::IntArrayRef slots) const;
  void release_if_cleared(const Request& request, at::IntArrayRef slots);

  std::vector<Slot> slots_;  // Only as long as the highest slot written.
  std::shared_ptr<const at::DimVector> last_shape_;
};

}  // namespace tensorarray
