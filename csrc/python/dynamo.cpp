#include "python/dynamo.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <string_view>

#include "array/inspector.h"

namespace tensorarray::python {
namespace {

struct View {
  PyObject_HEAD;
  TensorArray* array;  // Owns a reference.
  // The tensors last handed out, by attribute. Guards tell tensors apart by address, and would take
  // one that was freed for the next one made.
  PyObject* tensors;
};

PyTypeObject* view_type = nullptr;

// A tensor with no memory, whose first length is `number` + 2. Dynamo lets a length vary where it
// would fix an int, unless it is 0 or 1.
at::Tensor marker_tensor(int64_t number) {
  return at::Tensor(at::detail::empty_cpu({number + 2, 0}, at::kByte));
}

py::object describe_options(TensorArray& array) {
  std::optional<Inspector> seen(std::in_place, array);
  const ElementSpec spec = seen->spec();
  const auto flags =
      std::tuple(seen->ledger().grows(), seen->clears(), spec.identical_shapes,
                 seen->ledger().rewrite() == Rewrite::Replace, seen->contiguous(), seen->closed(),
                 seen->serves_gradients(), seen->has_block(), seen->knows_length());
  seen.reset();  // Making Python objects can run finalizers.
  py::object shape = py::none();
  if (spec.shape) {
    shape = py::tuple(py::cast(at::IntArrayRef(*spec.shape).vec()));
  }
  return py::make_tuple(array.name(), spec.dtype, spec.device, shape, flags);
}

std::pair<std::string, std::optional<at::Tensor>> describe_slot(TensorArray& array, int64_t slot) {
  constexpr const char* kStates[] = {"empty", "written", "read", "cleared"};
  const Inspector seen(array);
  if (seen.closed()) {
    return {"closed", std::nullopt};
  }
  try {
    const at::Tensor value = seen.contiguous() ? at::Tensor() : seen.value(slot);
    return {kStates[static_cast<int>(seen.ledger().state(slot))],
            value.defined() ? std::optional(value) : std::nullopt};
  } catch (const c10::Error&) {
    return {"edited", std::nullopt};
  }
}

std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> describe_block(TensorArray& array) {
  const c10::AutoGradMode grad_mode(true);  // The graph may turn it on.
  const Inspector seen(array);
  try {
    if (seen.has_block()) {
      const auto [values, cells, lengths] = seen.contents();
      return std::tuple(values, cells, lengths);
    }
  } catch (const c10::Error&) {  // A view was edited, which the trace reports.
  }
  return std::nullopt;
}

// The shape of all elements, None if there is none, or else "unequal".
py::object describe_elements(TensorArray& array) {
  std::optional<std::vector<int64_t>> lengths;
  try {
    const Inspector seen(array);
    if (const auto shape = seen.closed() ? std::nullopt : seen.common_shape()) {
      lengths = shape->vec();
    }
  } catch (const c10::ValueError&) {
    return py::str("unequal");
  }
  return lengths ? py::object(py::tuple(py::cast(*lengths))) : py::none();
}

PyObject* view_attribute(PyObject* self, PyObject* attribute) {
  HANDLE_TH_ERRORS
  TensorArray& array = *reinterpret_cast<View*>(self)->array;
  const py::handle tensors = reinterpret_cast<View*>(self)->tensors;
  const std::string name = py::str(attribute);
  constexpr std::string_view kSlot = "slot_";
  py::object result;
  if (name == "options") {
    result = describe_options(array);
  } else if (name == "size" || name == "length") {
    const auto count = name == "size" ? &Ledger::size : &Ledger::length;
    const int64_t number = (Inspector(array).ledger().*count)();
    tensors[attribute] = result = py::cast(marker_tensor(number));
  } else if (name == "elements") {
    result = describe_elements(array);
  } else if (name == "block") {
    tensors[attribute] = result = py::cast(describe_block(array));
  } else if (name == "token") {
    result = tensors.attr("setdefault")(name, marker_tensor(0));
  } else if (name.compare(0, kSlot.size(), kSlot) == 0) {
    result = py::cast(describe_slot(array, std::stoll(name.substr(kSlot.size()))));
  } else {
    return PyObject_GenericGetAttr(self, attribute);
  }
  return result.release().ptr();
  END_HANDLE_TH_ERRORS
}

void deallocate_view(PyObject* self) {
  const auto array = TensorArray::Handle::reclaim(reinterpret_cast<View*>(self)->array);
  Py_XDECREF(reinterpret_cast<View*>(self)->tensors);
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

// With mode="reduce-overhead", the next call of the graph overwrites its CUDA outputs.
py::object safe_to_keep(py::handle argument) {
  if (THPVariable_Check(argument.ptr()) && THPVariable_Unpack(argument.ptr()).is_cuda()) {
    return py::cast(THPVariable_Unpack(argument.ptr()).clone());
  }
  return py::reinterpret_borrow<py::object>(argument);
}

}  // namespace

py::object make_view(TensorArray::Handle array) {
  auto view = py::reinterpret_steal<py::object>(view_type->tp_alloc(view_type, 0));
  if (!view) {
    throw py::error_already_set();
  }
  reinterpret_cast<View*>(view.ptr())->array = array.release();
  reinterpret_cast<View*>(view.ptr())->tensors = py::dict().release().ptr();
  return view;
}

void replay_journal(py::handle core, py::handle journal) {
  // What the graph wrote under no_grad has no history, and the rest must keep its own.
  const c10::AutoGradMode grad_mode(true);
  const auto restore = c10::make_scope_exit(
      [before = std::exchange(results_are_discarded, true)] { results_are_discarded = before; });
  for (const py::handle entry : journal) {
    py::list arguments;
    for (const py::handle argument : entry[py::int_(1)]) {
      arguments.append(safe_to_keep(argument));
    }
    core.attr(entry[py::int_(0)])(*arguments);
  }
}

void add_view_type(py::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(deallocate_view)},
                                {Py_tp_getattro, reinterpret_cast<void*>(view_attribute)},
                                {}};
  static PyType_Spec spec = {"torch_tensorarray._native._C.View", sizeof(View), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  view_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!view_type) {
    throw py::error_already_set();
  }
  module.attr("View") = py::handle(reinterpret_cast<PyObject*>(view_type));
}

}  // namespace tensorarray::python
