#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "loop/runtime.h"

namespace tensorarray::loop {

// A constant, plus multiples of products of symbols.
struct Size {
  int64_t constant;
  std::vector<std::pair<std::vector<size_t>, int64_t>> terms;

  int64_t value(const std::vector<int64_t>& symbols) const {
    int64_t total = constant;
    for (const auto& [product, factor] : terms) {
      int64_t term = factor;
      for (const size_t symbol : product) {
        term *= symbols[symbol];
      }
      total += term;
    }
    return total;
  }
};

at::DimVector values_of(const std::vector<Size>& sizes, const std::vector<int64_t>& symbols);

struct Buffer {
  enum class Origin { Given, GivenWithAnyStrides, Temporary, Later };

  Origin origin;
  std::vector<Size> sizes;
  at::ScalarType dtype;
  c10::Device device;
  std::optional<at::Tensor> constant;

  at::Tensor allocate(const std::vector<int64_t>& symbols) const;
};

// A strided tensor inside a buffer. All counts are in elements.
struct View {
  size_t buffer;
  Size offset;
  std::vector<Size> sizes;
  std::vector<Size> strides;
  bool is_as_given;  // Then it is the caller's tensor, with that tensor's strides.
};

// Where a buffer lies in one run.
struct Place {
  at::Tensor tensor;
  int64_t offset = 0;  // From the tensor's first element.
  char* address = nullptr;
};

struct BoundCall;

// The state of one run of a program.
struct Frame : Runtime {
  const std::vector<Buffer>& buffers;
  std::vector<Place> places;
  std::vector<int64_t> symbols;
  std::vector<std::shared_ptr<BoundCall>> calls;  // Each is made when it is first run.
  void (*on_poll)();
  c10::impl::LocalDispatchKeySet callers_keys;  // A signal handler runs with these.
  std::chrono::steady_clock::time_point last_poll = std::chrono::steady_clock::now();

  int64_t value_of(const Size& size) const { return size.value(symbols); }
  void bind(size_t buffer, at::Tensor tensor, int64_t offset = 0);
  void allocate(size_t buffer);
  at::Tensor tensor_of(const View& view) const;
  // Of a bool or an int64. On a GPU, this waits for it.
  int64_t read(const View& scalar) const;
  void poll_if_due();
};

bool is_dense(const at::Tensor& tensor);

}  // namespace tensorarray::loop
