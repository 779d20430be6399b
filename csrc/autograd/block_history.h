#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "kernels/transfer.h"

namespace tensorarray {

class GradientBlocks;

// Autograd for a contiguous array, in which a read or a write costs the elements it touches.
//
// Backward of a read adds into a gradient block, and backward of a write takes its cells from
// there. That is right because a cell is written once, and never after it is read. To order the
// two, each write yields an empty token, and a read depends on the tokens of the writes that it
// may see. Tokens carry no gradient.
class BlockHistory {
 public:
  // Whether a read made now needs a backward node.
  bool is_recording() const;

  // Call these after the transfer. `trail` is its trail, needed when `selection` has an index.
  // `slots` lists the same slots if the host knows them, and is empty otherwise.
  void record_write(const at::Tensor& block, const at::Tensor& rows, const Selection& selection,
                    const at::Tensor& trail, at::IntArrayRef slots);
  // Returns `rows` with a history. If they are a view of the block, an edit of it is caught.
  at::Tensor record_read(const at::Tensor& block, at::Tensor rows, const Selection& selection,
                         const at::Tensor& trail, at::IntArrayRef slots);

 private:
  const at::Tensor& token_of_located_writes();
  std::vector<at::Tensor> tokens_for(const Selection& selection, at::IntArrayRef slots);

  std::shared_ptr<GradientBlocks> gradients_;  // Made by the first differentiable write.
  std::vector<at::Tensor> token_of_slot_;      // For writes at slots that the host knows.
  at::Tensor token_of_unlocated_writes_;
  at::Tensor token_of_linked_writes_;
  std::vector<at::Tensor> unlinked_tokens_;
};

}  // namespace tensorarray
