#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/utils/pybind.h>

#include "array/tensor_array.h"

namespace tensorarray::python {

// An index, a size or a list of them, with its kind kept for the array to judge.
c10::IValue to_integers(py::handle object);

// A tensor as it is. Anything else goes through the function given to `set_value_converter`.
at::Tensor to_value(const char* operation, TensorArray& array, py::handle object);
void set_value_converter(py::function converter);

std::optional<at::Tensor> to_mask(const char* operation, TensorArray& array, py::handle object);
// A bool or a tensor as it is. Anything else becomes a string, for the array to refuse.
c10::IValue to_flag(py::handle object);
int64_t to_dim(const Call& call, py::handle object);
std::string to_text(const Call& call, const char* what, py::handle object);
std::optional<at::ScalarType> to_dtype(const Call& call, py::handle object);
std::optional<at::Device> to_device(const Call& call, py::handle object);
std::optional<std::vector<int64_t>> to_element_shape(const Call& call, py::handle object);

// A saved state is nested tuples of tensors, strings, bools, ints and None. An object of any other
// kind becomes a field that fails the loader's checks.
c10::IValue to_state(py::handle object, int depth = 0);
py::object state_to_python(const c10::IValue& state);

}  // namespace tensorarray::python
