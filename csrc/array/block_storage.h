#pragma once

#include "array/storage.h"
#include "autograd/block_history.h"
#include "kernels/transfer.h"

namespace tensorarray {

void check_has_kernels(const Call& call, at::Device device);
void raise_if_faulty(const Request& request, const Selection& selection, TransferFault found);

// The storage of a contiguous array: elements are copied into one block, of which reads of
// consecutive slots are views.
//
// - A view stays valid because the slots that it covers are sealed against writes.
// - The block has its own record of states, on its device, which every transfer checks. The ledger
//   sees only the indices that the host knows, so it rejects early but is not the last word.
// - Growth moves to a new block. Views of the old one keep it alive.
class BlockStorage final : public Storage {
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
  std::optional<at::IntArrayRef> written_shape(int64_t) const override { return std::nullopt; }
  std::unique_ptr<Storage> converted(const Call& call, const Convert& convert) const override;

  // At an index that the host does not look at: [items] for whole slots, or [1, rows] for one slot
  // per row. `size` is the array's size after the write.
  void write_unlocated(const Request& request, const Selection& selection, const at::Tensor& rows,
                       int64_t size);
  at::Tensor read_unlocated(const Request& request, const Selection& selection);

  // One for each row.
  at::Tensor row_lengths(const Request& request);
  // The part of len(ta) that the ledger does not know. Waits for the device.
  int64_t unlocated_length(const Call& call) const;

  // `index` with its negative entries counted back from len(ta), without waiting.
  at::Tensor counted_back(const at::Tensor& index) const;
  at::Tensor plus_length(const at::Tensor& index) const;

  // Makes the block, or refits it to the spec, now rather than at the next call.
  void allocate(const Request& request);
  bool is_allocated() const { return block_.values.defined(); }

  bool has_unlocated_writes() const { return has_unlocated_writes_; }

  // The first `size` slots, with none of the effects of a read. The values are a differentiable
  // view, and the states are copies.
  Block contents(const Call& call, int64_t size) const;
  // Starts again from a copy of `contents`, through which gradients flow.
  void assign(const Call& call, const Block& contents);
  // Copies in the first of `size` slots, of which none that was taken has another value. So views
  // stay valid, and the elements keep their history.
  void assign_leading(const Request& request, const Block& leading, int64_t size);

 private:
  // What block_ must become for a request. Assign it once nothing else can fail.
  Block prepared(const Request& request, int64_t size, bool per_row,
                 bool may_capture = false) const;
  void commit(Block block);
  void check_unedited(const Call& call) const;
  void store(const Request& request, Selection selection, at::IntArrayRef slots, at::Tensor rows,
             int64_t size);
  at::Tensor load(const Request& request, Selection selection, at::IntArrayRef slots, bool as_view);

  Block block_;
  int64_t version_ = 0;
  bool has_unlocated_writes_ = false;
  mutable bool is_in_cuda_graph_ = false;  // The graph holds the block's addresses.
  mutable BlockHistory history_;
};

}  // namespace tensorarray
