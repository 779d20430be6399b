#include "python/edit_watch.h"

#include <ATen/EmptyTensor.h>

#include <cstring>

namespace tensorarray::python {
namespace {

// To read all of a large tensor would cost a short step as much as its own work.
constexpr size_t kBytesReadWhole = 1 << 16, kSamples = 1024;

}  // namespace

EditWatch::EditWatch(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.current_version()),
      storage_(tensor.storage().getWeakStorageImpl()) {
  if (tensor.is_cpu() && tensor.numel() != 0) {
    first_byte_ = tensor.storage_offset() * tensor.itemsize();
    end_byte_ = first_byte_ + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                               tensor.itemsize());
    checksum_ = checksum(*tensor.storage().unsafeGetStorageImpl());
  }
}

uint64_t EditWatch::checksum(const c10::StorageImpl& storage) const {
  const size_t end = std::min(end_byte_, storage.nbytes()), bytes = end_byte_ - first_byte_;
  // An odd number of words, so that the samples do not all lie in one column.
  const size_t stride =
      sizeof(uint64_t) * (bytes <= kBytesReadWhole ? 1 : bytes / 8 / kSamples | 1);
  const char* const data = static_cast<const char*>(storage.data());
  uint64_t sum = 0;
  const auto add = [&](size_t at, size_t count) {
    uint64_t word = 0;
    std::memcpy(&word, data + at, count);
    sum += (word ^ word >> 29) * (2 * at + 1);
  };
  size_t at = first_byte_;
  for (; at + sizeof(uint64_t) <= end; at += stride) {
    add(at, sizeof(uint64_t));
  }
  if (at < end) {
    add(at, end - at);
  }
  return sum;
}

bool EditWatch::saw_an_edit() const {
  const auto storage = storage_.lock();
  return counter_.current_version() != version_ ||
         (storage && end_byte_ != 0 && checksum(*storage) != checksum_);
}

}  // namespace tensorarray::python
