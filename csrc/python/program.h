#pragma once

#include <torch/csrc/utils/pybind.h>

namespace tensorarray::python {

// Adds `Program` and `Operand`, with which the planner writes and runs a rolled loop.
void add_program_type(py::module_& module);

}  // namespace tensorarray::python
