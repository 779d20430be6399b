#include "python/foreign_memory.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/Exceptions.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace tensorarray::python {
namespace {

// Once Python starts to exit, it kills or parks any other thread that asks for the GIL. So from
// then on only the exiting thread calls it, and the process's end takes the memory of the others.
std::atomic<std::thread::id> exiting_thread{};
std::atomic<bool> has_exited{false};
std::atomic<int> calls_under_way{0};

void before_exit() {
  exiting_thread = std::this_thread::get_id();
  // Bounded: a deallocator may be waiting for ever, and a forked child inherits the count.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  const py::gil_scoped_release release;
  while (calls_under_way > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void call_and_drop(PyObject* release) {
  ++calls_under_way;
  const std::thread::id exiting = exiting_thread;
  if (!has_exited && (exiting == std::thread::id() || exiting == std::this_thread::get_id())) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    {
      const py::error_scope pending_error;  // The tensor may go while an exception unwinds.
      if (PyObject* result = PyObject_CallNoArgs(release)) {
        Py_DECREF(result);
      } else {
        PyErr_WriteUnraisable(release);
      }
      Py_DECREF(release);
    }
    PyGILState_Release(gil);
  }
  --calls_under_way;
}

at::Tensor tensor_at(uintptr_t address, const std::vector<int64_t>& shape, at::ScalarType dtype,
                     at::Device device, const py::function& release) {
  // Filled in only on success: after a failure the memory is still the caller's.
  const auto callback = std::make_shared<PyObject*>(nullptr);
  const auto deleter = [callback](void*) {
    if (*callback) {
      call_and_drop(*callback);
    }
  };
  at::Tensor tensor = at::for_blob(reinterpret_cast<void*>(address), shape)
                          .deleter(deleter)
                          .options(at::dtype(dtype).device(device))
                          .target_device(address == 0 ? std::optional(device) : std::nullopt)
                          .make_tensor();
  *callback = release.inc_ref().ptr();
  return tensor;
}

}  // namespace

void add_foreign_memory(py::module_& module) {
  module.def("tensor_at", torch::wrap_pybind_function(&tensor_at));
  py::module_::import("atexit").attr("register")(py::cpp_function(&before_exit));
  Py_AtExit([] { has_exited = true; });
}

}  // namespace tensorarray::python
