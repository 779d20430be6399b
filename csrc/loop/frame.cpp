#include "loop/frame.h"

#include <ATen/ops/empty.h>

#include "kernels/page_faults.h"

namespace tensorarray::loop {

bool is_dense(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

at::DimVector values_of(const std::vector<Size>& sizes, const std::vector<int64_t>& symbols) {
  at::DimVector values;
  for (const Size& size : sizes) {
    values.push_back(size.value(symbols));
  }
  return values;
}

at::Tensor Buffer::allocate(const std::vector<int64_t>& symbols) const {
  at::Tensor tensor = at::empty(values_of(sizes, symbols), at::dtype(dtype).device(device));
  prepare_to_fill(tensor);
  return tensor;
}

void Frame::bind(size_t buffer, at::Tensor tensor, int64_t offset) {
  // Not mutable_data_ptr, which would copy a lazily cloned input that the program only reads.
  auto* start = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  char* address = start + offset * tensor.element_size();
  places[buffer] = {std::move(tensor), offset, address};
}

void Frame::allocate(size_t buffer) {
  bind(buffer, buffers[buffer].allocate(symbols));
}

at::Tensor Frame::tensor_of(const View& view) const {
  const auto& [tensor, offset, address] = places[view.buffer];
  if (view.is_as_given) {
    return tensor;
  }
  return tensor.as_strided(values_of(view.sizes, symbols), values_of(view.strides, symbols),
                           tensor.storage_offset() + offset + value_of(view.offset));
}

int64_t Frame::read(const View& scalar) const {
  const Place& place = places[scalar.buffer];
  if (!place.tensor.is_cpu()) {
    return tensor_of(scalar).item<int64_t>();
  }
  const int64_t at = value_of(scalar.offset);
  return place.tensor.scalar_type() == at::kBool ? place.address[at] != 0
                                                 : reinterpret_cast<int64_t*>(place.address)[at];
}

void Frame::poll_if_due() {
  // Polling takes the GIL, which another thread may hold for milliseconds.
  constexpr std::chrono::milliseconds kInterval(50);
  if (std::chrono::steady_clock::now() - last_poll > kInterval) {
    const c10::impl::ForceDispatchKeyGuard as_the_caller(callers_keys);
    on_poll();
    last_poll = std::chrono::steady_clock::now();
  }
}

}  // namespace tensorarray::loop
