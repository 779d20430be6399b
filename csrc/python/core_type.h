#pragma once

#include <torch/csrc/utils/pybind.h>

#include "array/tensor_array.h"

namespace tensorarray::python {

// Adds `Core`, the direct binding of TensorArray, to the module.
void add_core_type(py::module_& module);

// The one Core object of this array, so that aliases are the same object to torch.compile.
py::object wrap(TensorArray::Handle array);

}  // namespace tensorarray::python
