#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "array/element_spec.h"
#include "array/ledger.h"

namespace tensorarray {

// What a storage is told about an operation that the ledger and the spec have accepted.
struct Request {
  const Call& call;
  Access access;
  const ElementSpec& spec;  // For a write, with what the new elements teach.
  const Ledger& ledger;     // As it was before the operation.
};

// Where the values live. A method that raises has changed nothing. `slots` is never empty.
class Storage {
 public:
  virtual ~Storage() = default;

  virtual void write(const Request& request, int64_t slot, const at::Tensor& value) = 0;
  // Row k goes to slots[k].
  virtual void write_stacked(const Request& request, at::IntArrayRef slots,
                             const at::Tensor& rows) = 0;
  virtual void write_split(const Request& request, at::IntArrayRef slots, const at::Tensor& value,
                           at::IntArrayRef lengths) = 0;

  virtual at::Tensor read(const Request& request, int64_t slot) = 0;
  // `as_view` is given for consecutive slots, and allows a result that shares their memory.
  virtual at::Tensor read_stacked(const Request& request, at::IntArrayRef slots, int64_t dim,
                                  bool as_view) = 0;
  // Also gives each element's first length. The slots are consecutive.
  virtual at::Tensor read_concatenated(const Request& request, at::IntArrayRef slots,
                                       std::vector<int64_t>& lengths) = 0;

  // The shape of what was last written to `slot`, even if it is cleared.
  virtual std::optional<at::IntArrayRef> written_shape(int64_t slot) const = 0;

  // The same elements, each passed through `convert`.
  using Convert = std::function<at::Tensor(const at::Tensor&)>;
  virtual std::unique_ptr<Storage> converted(const Call& call, const Convert& convert) const = 0;
};

// The shape of the zeros that an empty slot reads as.
inline at::IntArrayRef empty_slot_shape(const Request& request, int64_t slot) {
  TORCH_CHECK(request.spec.knows_shape(), request.call, "index ", slot,
              " was never written, and the element shape (", request.spec.describe_shape(),
              ") does not say which zeros to give; write it first, or pass a full element_shape");
  return *request.spec.shape;
}

inline void check_concatenable(const Call& call, at::IntArrayRef element_shape) {
  TORCH_CHECK_VALUE(!element_shape.empty(), call,
                    "a scalar element has no first dimension to join along; use stack()");
}

}  // namespace tensorarray
