#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/InferenceMode.h>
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
#include "python/edit_watch.h"
#include "python/foreign_memory.h"
#include "python/keys.h"
#include "python/program.h"
#include "python/signals.h"

namespace tensorarray::python {
namespace {

#ifdef __clang__
constexpr const char* kCompiler = "Clang " __clang_version__;
#else
constexpr const char* kCompiler = "GCC " __VERSION__;
#endif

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

py::object from_state(py::handle state) {
  return wrap(TensorArray::load(to_state(state)));
}

// Whether torch.func is active, or one of those has a tangent or is a transform's wrapper.
bool is_transformed(const std::vector<std::optional<at::Tensor>>& tensors) {
  using Key = c10::DispatchKey;
  const c10::DispatchKeySet wrappers(
      {Key::FuncTorchGradWrapper, Key::FuncTorchBatched, Key::Batched});
  return c10::impl::tls_is_dispatch_key_included(Key::FuncTorchDynamicLayerFrontMode) ||
         std::any_of(tensors.begin(), tensors.end(), [&](const auto& tensor) {
           return tensor && (tensor->key_set().has_any(wrappers) || has_tangent(*tensor));
         });
}

// For an operator's kernel, in which the dispatcher has turned autograd and the transforms off.
py::object call_with_all_of_torch(const py::function& function) {
  const c10::InferenceMode no_inference(false);
  const c10::impl::ForceDispatchKeyGuard as_in_a_new_thread(c10::default_included_set,
                                                            c10::default_excluded_set);
  return function();
}

// For this thread alone, where sys.setrecursionlimit would reach them all. It may be negative.
void allow_deeper_calls(int frames) {
#if PY_VERSION_HEX >= 0x030C0000
  PyThreadState_Get()->py_recursion_remaining += frames;
#elif PY_VERSION_HEX >= 0x030B0000
  PyThreadState_Get()->recursion_remaining += frames;
#else
  PyThreadState_Get()->recursion_depth -= frames;
#endif
  // The first releases of 3.12 have a low limit of their own for calls by way of C, at 3 for each.
#if defined(C_RECURSION_LIMIT) && C_RECURSION_LIMIT == 1500
  PyThreadState_Get()->c_recursion_remaining += 3 * frames;
#endif
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  interpreter = &kPython;
  add_core_type(module);
  add_view_type(module);
  add_program_type(module);
  add_foreign_memory(module);
  add_signal_functions(module);
  add_key_functions(module);
  module.def("is_tracing", &is_tracing);
  module.def("has_dispatch_mode", [] { return c10::impl::TorchDispatchModeTLS::any_modes_set(); });
  module.def("has_tangent", &has_tangent);
  module.def("is_transformed", &is_transformed);
  module.def("call_with_all_of_torch", &call_with_all_of_torch);
  module.def("allow_deeper_calls", &allow_deeper_calls);
  py::class_<EditWatch>(module, "EditWatch", py::module_local())
      .def(py::init<const at::Tensor&>())
      .def("saw_an_edit", &EditWatch::saw_an_edit);
  module.attr("has_cuda") = cuda::kBuilt;
  module.attr("compiler") = kCompiler;
  module.def("from_handle", torch::wrap_pybind_function(&from_handle));
  module.def("from_state", torch::wrap_pybind_function(&from_state));
  module.def("set_value_converter", &set_value_converter);
}

}  // namespace tensorarray::python
