#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/api/object.h>
#include <torch/custom_class.h>

#include "array/interpreter.h"
#include "autograd/modes.h"
#include "cuda/launchers.h"
#include "python/conversions.h"
#include "python/core_type.h"
#include "python/dynamo.h"
#include "python/foreign_memory.h"
#include "python/program.h"

namespace tensorarray::python {
namespace {

void wait_without_gil(std::mutex& mutex) {
  std::optional<py::gil_scoped_release> release;
  if (Py_IsInitialized() && PyGILState_Check()) {
    release.emplace();
  }
  mutex.lock();
}

c10::Device torch_default_device() {
  if (!at::impl::torch_function_mode_enabled()) {  // Setting a default device enters a mode.
    return c10::kCPU;
  }
  const py::gil_scoped_acquire gil;
  return py::module_::import("torch").attr("get_default_device")().cast<c10::Device>();
}

constexpr Interpreter kPython{wait_without_gil, torch_default_device};

py::object from_handle(py::handle handle) {
  c10::IValue object;
  if (py::isinstance<torch::jit::Object>(handle)) {
    object = handle.cast<torch::jit::Object>()._ivalue();
  }
  TORCH_CHECK_TYPE(
      object.isObject() && object.type() == c10::getCustomClassType<TensorArray::Handle>(),
      "TensorArray.from_handle: invalid argument: expected a "
      "torch.classes.tensorarray.TensorArray, got ",
      Py_TYPE(handle.ptr())->tp_name);
  return wrap(object.toCustomClass<TensorArray>());
}

// Saved states are nested tuples of these few kinds. Any other fails the loader's checks.
c10::IValue to_state(py::handle object, int depth) {
  constexpr int kMaxDepth = 8;
  if (PyUnicode_Check(object.ptr())) {
    return std::string(object.attr("encode")("utf-8", "replace").cast<py::bytes>());
  }
  if (!PyTuple_Check(object.ptr()) || depth == kMaxDepth) {
    const bool is_leaf =
        object.is_none() || PyLong_Check(object.ptr()) || THPVariable_Check(object.ptr());
    return is_leaf ? to_integers(object) : c10::IValue(0.0);
  }
  std::vector<c10::IValue> fields;
  for (const py::handle field : object) {
    fields.push_back(to_state(field, depth + 1));
  }
  return c10::ivalue::Tuple::create(std::move(fields));
}

py::object from_state(py::handle state) {
  return wrap(TensorArray::load(to_state(state, 0)));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  interpreter = &kPython;
  add_core_type(module);
  add_view_type(module);
  add_program_type(module);
  add_foreign_memory(module);
  module.def("is_tracing", &is_tracing);
  module.attr("has_cuda") = cuda::kBuilt;
  module.def("from_handle", torch::wrap_pybind_function(&from_handle));
  module.def("from_state", torch::wrap_pybind_function(&from_state));
  module.def("set_value_converter", &set_value_converter);
}

}  // namespace tensorarray::python
