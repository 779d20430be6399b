#pragma once

#include <torch/csrc/utils/pybind.h>

namespace tensorarray::python {

// Adds `tensor_at(address, shape, dtype, device, release)`: a tensor on memory that Python owns.
// `release` is called once, on whichever thread drops the last reference to that memory.
void add_foreign_memory(py::module_& module);

}  // namespace tensorarray::python
