#pragma once

#include <torch/csrc/utils/pybind.h>

namespace tensorarray::python {

void add_key_functions(py::module_& module);

}  // namespace tensorarray::python
