// Puts off Python's signal handlers while torch runs code that cannot take an exception. Dynamo's
// guards would swallow a KeyboardInterrupt, and in a tracer's destructor one ends the process.
//
// This is C++ because Python could be interrupted between swapping a handler and entering a `try`.

#include "python/signals.h"

#include <csignal>
#include <optional>
#include <vector>

namespace tensorarray::python {
namespace {

struct SignalModule {
  py::object get = py::module_::import("_signal").attr("getsignal");
  py::object set = py::module_::import("_signal").attr("signal");
  py::object main_thread = py::module_::import("threading").attr("main_thread");
};

const SignalModule& signal_module() {
  static const auto* const module = new SignalModule;  // It outlives the interpreter.
  return *module;
}

py::object handler_of(int number) {
  PyObject* handler = PyObject_CallOneArg(signal_module().get.ptr(), py::int_(number).ptr());
  return handler ? py::reinterpret_steal<py::object>(handler) : throw py::error_already_set();
}

// Python also installs its own C handler and flags, which would replace another library's.
void set_handler(int number, const py::handle handler) {
  struct sigaction action;
  sigaction(number, nullptr, &action);
  signal_module().set(number, handler);
  sigaction(number, &action, nullptr);
}

class Hold {
 public:
  static inline thread_local Hold* current = nullptr;

  void start() {
    current = this;
    for (int number = 1; number < NSIG; ++number) {
      if (py::object handler = handler_of(number); PyCallable_Check(handler.ptr())) {
        handlers_.emplace_back(number, std::move(handler));
        set_handler(number, note_);
      }
    }
  }

  void run_handlers() {
    while (!arrived_.empty()) {
      const py::tuple arguments = arrived_.attr("popitem")();
      for (const auto& [number, handler] : handlers_) {
        if (number == arguments[0].cast<int>()) {
          handler(*arguments);
        }
      }
    }
  }

  // Setting a handler runs those that are due, and one that is already back may raise.
  void finish() {
    current = nullptr;
    std::optional<py::error_already_set> raised;
    for (const auto& [number, handler] : handlers_) {
      for (int tries = 0; tries < NSIG && handler_of(number).is(note_); ++tries) {
        try {
          set_handler(number, handler);
        } catch (const py::error_already_set& error) {
          raised = error;
        }
      }
    }
    run_handlers();
    if (raised) {
      throw *raised;
    }
  }

 private:
  py::dict arrived_;  // From a signal's number to the frame that it has interrupted.
  py::object note_ = arrived_.attr("__setitem__");
  std::vector<std::pair<int, py::object>> handlers_;
};

// Only that thread runs handlers.
bool is_the_main_thread() {
  const py::object main_thread = signal_module().main_thread();
  return main_thread.attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
}

py::object call_holding_signals(const py::function& function, const py::args& arguments) {
  if (Hold::current || !is_the_main_thread()) {
    return function(*arguments);
  }
  Hold hold;
  py::object result;
  try {
    hold.start();
    result = function(*arguments);
  } catch (...) {
    hold.finish();
    throw;
  }
  hold.finish();
  return result;
}

void run_held_handlers() {
  if (Hold::current) {
    Hold::current->run_handlers();
  }
}

}  // namespace

void add_signal_functions(py::module_& module) {
  signal_module();  // Now, since an import may release the GIL while the static is locked.
  module.def("call_holding_signals", &call_holding_signals);
  module.def("run_held_handlers", &run_held_handlers);
}

}  // namespace tensorarray::python
