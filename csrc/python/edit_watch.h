#pragma once

#include <ATen/core/Tensor.h>

namespace tensorarray::python {

// Notices a later edit of a tensor, and keeps none of its memory alive.
class EditWatch {
 public:
  explicit EditWatch(const at::Tensor& tensor);

  bool saw_an_edit() const;

 private:
  uint64_t checksum(const c10::StorageImpl& storage) const;

  c10::VariableVersion counter_;
  uint32_t version_;
  // An edit through `.data` or NumPy leaves the version alone, so the bytes are compared too.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  size_t first_byte_ = 0, end_byte_ = 0;
  uint64_t checksum_ = 0;
};

}  // namespace tensorarray::python
