#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "array/call.h"

namespace tensorarray {

// What an array knows of its elements. Whatever is unknown, the first element may fix.
struct ElementSpec {
  std::optional<at::ScalarType> dtype;
  std::optional<at::Device> device;
  std::optional<at::DimVector> shape;  // -1 is an unknown length.
  bool identical_shapes = false;

  // Raises unless an array can be built from this.
  void validate(const Call& call) const;

  // Check an element, and learn from it. Call these on a copy, so that a failure changes nothing.
  void admit_type(const Call& call, const at::Tensor& value);
  void admit_shape(const Call& call, at::IntArrayRef element_shape);

  // Whether the lengths from dimension `first` on are all known.
  bool knows_shape(size_t first = 0) const;
  std::string describe_shape() const;

  // Torch's defaults stand in for what is unknown.
  at::TensorOptions options() const;
};

// As Python prints it: "torch.float32".
std::string dtype_name(at::ScalarType dtype);

// at::zeros, which lacks several of the rarer dtypes.
at::Tensor zeros_of(at::IntArrayRef shape, const at::TensorOptions& options);

// The shape of `count` elements stacked along `dim`.
at::DimVector stacked_shape(at::IntArrayRef element_shape, int64_t count, int64_t dim = 0);

}  // namespace tensorarray
