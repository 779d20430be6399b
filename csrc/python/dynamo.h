#pragma once

// The two ends of a compiled graph that uses an array from outside: looking at the array before
// the graph runs, and applying the graph's calls to it afterwards.

#include <torch/csrc/utils/pybind.h>

#include "array/tensor_array.h"

namespace tensorarray::python {

void add_view_type(py::module_& module);

// An object whose attributes describe `array` as it is now. Each is computed when it is asked for,
// so Dynamo guards only on the slots that a graph reads. None of them raises.
py::object make_view(TensorArray::Handle array);

// Calls each (method name, arguments) of `journal` on `core`.
void replay_journal(py::handle core, py::handle journal);

}  // namespace tensorarray::python
