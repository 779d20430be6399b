// A list-like call must cost about what list.append does, so this uses CPython's fast calls:
// a call through torch.classes costs fifty times as much.

#include "python/core_type.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/api/object.h>
#include <torch/version.h>

#include "python/conversions.h"
#include "python/dynamo.h"

namespace tensorarray::python {
namespace {

using Handle = TensorArray::Handle;

struct Core {
  PyObject_HEAD;
  TensorArray* array;  // Owns a reference. Null until `init`.
  PyObject* view;      // Made on first use.
};

PyTypeObject* core_type = nullptr;

Core& as_core(PyObject* self) {
  return *reinterpret_cast<Core*>(self);
}

TensorArray& array_of(PyObject* self) {
  TORCH_CHECK(as_core(self).array, "TensorArray: invalid state: the array was never initialized");
  return *as_core(self).array;
}

void adopt(PyObject* self, Handle array) {
  TORCH_CHECK(!as_core(self).array, "TensorArray: invalid state: the array is already initialized");
  array->python_object = self;
  as_core(self).array = array.release();
}

void deallocate(PyObject* self) {
  Handle array;  // Released last, because its elements may have finalizers.
  if (as_core(self).array) {
    array = Handle::reclaim(as_core(self).array);
    array->python_object = nullptr;
  }
  Py_XDECREF(as_core(self).view);
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

template <typename Work>
auto without_gil(Work work) {
  const py::gil_scoped_release release;
  return work();
}

template <typename Result>
py::object to_python(Result&& result) {
  if constexpr (std::is_same_v<std::decay_t<Result>, Handle>) {
    return wrap(std::move(result));
  } else if constexpr (std::is_same_v<std::decay_t<Result>, py::object>) {
    return std::forward<Result>(result);
  } else {
    return py::cast(std::forward<Result>(result));
  }
}

template <typename Result, typename Self, typename... Arguments, size_t... Position>
PyObject* invoke(Result (*function)(Self, Arguments...), PyObject* self, PyObject* const* arguments,
                 std::index_sequence<Position...>) {
  const auto call = [&] {
    if constexpr (std::is_same_v<Self, PyObject*>) {
      return function(self, py::handle(arguments[Position])...);
    } else {
      return function(array_of(self), py::handle(arguments[Position])...);
    }
  };
  if constexpr (std::is_void_v<Result>) {
    call();
    Py_RETURN_NONE;
  } else {
    return to_python(call()).release().ptr();
  }
}

template <typename Result, typename Self, typename... Arguments>
constexpr size_t argument_count(Result (*)(Self, Arguments...)) {
  return sizeof...(Arguments);
}

template <auto kFunction>
PyObject* fast_call(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  constexpr size_t kCount = argument_count(kFunction);
  TORCH_CHECK_TYPE(count == kCount, "expected ", kCount, " arguments, got ", count);
  return invoke(kFunction, self, arguments, std::make_index_sequence<kCount>());
  END_HANDLE_TH_ERRORS
}

template <auto kFunction>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&fast_call<kFunction>)),
          METH_FASTCALL, nullptr};
}

// For a member that takes no arguments.
template <auto kMember>
auto member(TensorArray& array) {
  return (array.*kMember)();
}

template <auto kMember>
auto member_without_gil(TensorArray& array) {
  return without_gil([&] { return (array.*kMember)(); });
}

void init(PyObject* self, py::handle dtype, py::handle size, py::handle dynamic_size,
          py::handle clear_after_read, py::handle element_shape, py::handle identical_shapes,
          py::handle name, py::handle device, py::handle overwrite, py::handle contiguous) {
  const std::string text = to_text({"__init__", ""}, "name", name);
  const Call call{"__init__", text};
  const auto flag = [](py::handle object) -> bool { return py::bool_(object.cast<py::object>()); };
  adopt(self, TensorArray::create(to_dtype(call, dtype), to_integers(size), flag(dynamic_size),
                                  flag(clear_after_read), to_element_shape(call, element_shape),
                                  flag(identical_shapes), text, to_device(call, device),
                                  flag(overwrite), flag(contiguous)));
}

void write(TensorArray& array, py::handle index, py::handle value) {
  array.write(to_integers(index), to_value("write", array, value));
}

at::Tensor read(TensorArray& array, py::handle index) {
  return array.read(to_integers(index));
}

void append(TensorArray& array, py::handle value) {
  array.append(to_value("append", array, value));
}

void write_if(TensorArray& array, py::handle index, py::handle value, py::handle mask) {
  array.write_if(to_integers(index), to_value("write", array, value), to_flag(mask));
}

void append_if(TensorArray& array, py::handle value, py::handle mask) {
  array.append_if(to_value("append", array, value), to_flag(mask));
}

at::Tensor get(TensorArray& array, py::handle index) {
  return array.get(to_integers(index));
}

void set(TensorArray& array, py::handle index, py::handle value) {
  array.set(to_integers(index), to_value("__setitem__", array, value));
}

void scatter(TensorArray& array, py::handle indices, py::handle value) {
  without_gil([&, slots = to_integers(indices), rows = to_value("scatter", array, value)] {
    array.scatter(slots, rows);
  });
}

at::Tensor gather(TensorArray& array, py::handle indices) {
  return without_gil([&, slots = to_integers(indices)] { return array.gather(slots); });
}

void unstack(TensorArray& array, py::handle value, py::handle dim) {
  without_gil([&, rows = to_value("unstack", array, value),
               axis = to_dim({"unstack", array.name()}, dim)] { array.unstack(rows, axis); });
}

at::Tensor stack(TensorArray& array, py::handle dim) {
  return without_gil(
      [&, axis = to_dim({"stack", array.name()}, dim)] { return array.stack(axis); });
}

void split(TensorArray& array, py::handle value, py::handle lengths) {
  without_gil([&, rows = to_value("split", array, value), counts = to_integers(lengths)] {
    array.split(rows, counts);
  });
}

at::Tensor slice(TensorArray& array, py::handle start, py::handle stop) {
  return without_gil([&, first = to_integers(start), last = to_integers(stop)] {
    return array.slice(first, last);
  });
}

at::Tensor read_rows(TensorArray& array, py::handle index) {
  return array.read_rows(to_integers(index));
}

void write_rows(TensorArray& array, py::handle index, py::handle value, py::handle mask) {
  array.write_rows(to_integers(index), to_value("write_rows", array, value),
                   to_mask("write_rows", array, mask));
}

auto leading_slots(TensorArray& array, py::handle count) {
  return array.leading_slots(count.cast<int64_t>());
}

void assign(TensorArray& array, py::handle values, py::handle cells, py::handle lengths) {
  array.assign(values.cast<at::Tensor>(), cells.cast<at::Tensor>(), lengths.cast<at::Tensor>());
}

Handle grad(TensorArray& array, py::handle source) {
  return array.grad(to_text({"grad", array.name()}, "source", source));
}

Handle grad_with_shape(TensorArray& array, py::handle source, py::handle shape) {
  return array.grad_with_shape(to_text({"grad", array.name()}, "source", source),
                               to_integers(shape));
}

void retain_grad(TensorArray& array, py::handle source) {
  array.retain_grad(to_text({"retain_grad", array.name()}, "source", source));
}

Handle to(TensorArray& array, py::handle device) {
  const std::string name = array.name();
  const auto target = to_device({"to", name}, device);
  TORCH_CHECK_TYPE(target, (Call{"to", name}), "invalid argument: device must not be None");
  return without_gil([&] { return array.to(*target); });
}

void close(PyObject* self) {
  array_of(self).close();
  Py_CLEAR(as_core(self).view);
}

py::object state(TensorArray& array) {
  return state_to_python(without_gil([&] { return array.save(); }));
}

torch::jit::Object handle(TensorArray& array) {
  return c10::IValue(Handle::reclaim_copy(&array)).toObject();
}

PyMethodDef methods[] = {
    method<init>("init"),
    method<write>("write"),
    method<read>("read"),
    method<scatter>("scatter"),
    method<gather>("gather"),
    method<unstack>("unstack"),
    method<stack>("stack"),
    method<split>("split"),
    method<member_without_gil<&TensorArray::concat>>("concat"),
    method<member<&TensorArray::size>>("size"),
    method<close>("close"),
    method<member<&TensorArray::length>>("length"),
    method<append>("append"),
    method<write_if>("write_if"),
    method<append_if>("append_if"),
    method<get>("get"),
    method<set>("set"),
    method<slice>("slice"),
    method<member_without_gil<&TensorArray::jagged_parts>>("jagged_parts"),
    method<read_rows>("read_rows"),
    method<write_rows>("write_rows"),
    method<member<&TensorArray::lengths>>("lengths"),
    method<leading_slots>("leading_slots"),
    method<assign>("assign"),
    method<grad>("grad"),
    method<grad_with_shape>("grad_with_shape"),
    method<retain_grad>("retain_grad"),
    method<to>("to"),
    method<member<&TensorArray::detach>>("detach"),
    method<member<&TensorArray::dtype>>("dtype"),
    method<member<&TensorArray::device>>("device"),
    method<member<&TensorArray::element_shape>>("element_shape"),
    method<member<&TensorArray::name>>("name"),
    method<member<&TensorArray::closed>>("closed"),
    method<member<&TensorArray::repr>>("repr"),
    method<state>("state"),
    method<handle>("handle"),
    {},
};

// The attributes through which Dynamo sees and changes an array; see _tracing/recorder.py.

PyObject* get_none(PyObject*, void*) {
  Py_RETURN_NONE;
}

int set_recorder(PyObject*, PyObject*, void*) {
  return 0;  // It has no use once the graph has run.
}

int set_journal(PyObject* self, PyObject* journal, void*) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(journal, "cannot delete journal");
  replay_journal(self, journal);
  return 0;
  END_HANDLE_TH_ERRORS_RET(-1)
}

PyObject* get_view(PyObject* self, void*) {
  HANDLE_TH_ERRORS
  if (!as_core(self).view) {
    as_core(self).view = make_view(Handle::reclaim_copy(&array_of(self))).release().ptr();
  }
  return Py_NewRef(as_core(self).view);
  END_HANDLE_TH_ERRORS
}

PyGetSetDef attributes[] = {
    {"recorder", get_none, set_recorder},
    {"journal", get_none, set_journal},
    {"view", get_view},
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 12
    // Its Dynamo assigns to a descriptor like these only if the object has a __dict__.
    {"__dict__", [](PyObject*, void*) { return PyDict_New(); }},
#endif
    {},
};

}  // namespace

py::object wrap(Handle array) {
  if (array->python_object) {
    return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(array->python_object));
  }
  py::object core = py::handle(reinterpret_cast<PyObject*>(core_type))();
  adopt(core.ptr(), std::move(array));
  return core;
}

void add_core_type(py::module_& module) {
  // No tp_new, tp_init or tp_getattro: Dynamo can only build and assign to types that use object's.
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                {Py_tp_methods, methods},
                                {Py_tp_getset, attributes},
                                {}};
  static PyType_Spec spec = {"torch_tensorarray._native._C.Core", sizeof(Core), 0,
                             Py_TPFLAGS_DEFAULT, slots};
  core_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!core_type) {
    throw py::error_already_set();
  }
  module.attr("Core") = py::handle(reinterpret_cast<PyObject*>(core_type));
}

}  // namespace tensorarray::python
