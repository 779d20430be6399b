#include "python/conversions.h"

#include <ATen/core/functional.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "array/arguments.h"

namespace tensorarray::python {
namespace {

py::handle value_converter;  // Never released: it may outlive the interpreter.

// Saturates, so that the array's own checks report an int of any width.
int64_t saturated(py::handle integer) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (value == -1 && PyErr_Occurred()) {
    throw py::error_already_set();
  }
  return overflow == 0 ? value : overflow > 0 ? INT64_MAX : INT64_MIN;
}

c10::IValue to_integer(py::handle object) {
  PyObject* raw = object.ptr();
  if (PyLong_CheckExact(raw)) {
    return saturated(object);
  }
  if (THPVariable_Check(raw)) {
    return THPVariable_Unpack(raw);
  }
  if (object.is_none()) {
    return {};
  }
  if (PyBool_Check(raw)) {
    return raw == Py_True;
  }
  if (PyFloat_Check(raw)) {
    return PyFloat_AsDouble(raw);
  }
  if (py::hasattr(object, "__array__") &&
      py::getattr(object, "ndim", py::none()).equal(py::int_(0))) {
    return to_integer(object.attr("item")());
  }
  if (PyIndex_Check(raw) && !PySequence_Check(raw)) {
    return saturated(object);
  }
  return c10::str("<", Py_TYPE(raw)->tp_name, ">");
}

}  // namespace

c10::IValue to_integers(py::handle object) {
  PyObject* raw = object.ptr();
  const bool is_list = PyList_Check(raw) || PyTuple_Check(raw) || PyRange_Check(raw) ||
                       (!PyLong_CheckExact(raw) && !THPVariable_Check(raw) &&
                        py::getattr(object, "ndim", py::none()).equal(py::int_(1)));
  if (!is_list) {
    return to_integer(object);
  }
  if (PyRange_Check(raw) && PyObject_IsTrue(object[py::slice(kMaxSlots, INT64_MAX, 1)].ptr())) {
    return c10::List<int64_t>({INT64_MAX});  // Too large, and too long to spell out.
  }
  std::vector<c10::IValue> items;
  for (const py::handle item : object) {
    items.push_back(to_integer(item));
  }
  return c10::ivalue::Tuple::create(std::move(items));
}

void set_value_converter(py::function converter) {
  value_converter = converter.release();
}

at::Tensor to_value(const char* operation, TensorArray& array, py::handle object) {
  if (THPVariable_Check(object.ptr())) {
    return THPVariable_Unpack(object.ptr());
  }
  const std::string name = array.name();
  return value_converter(c10::str(Call{operation, name}), object, array.dtype(), array.device())
      .cast<at::Tensor>();
}

std::optional<at::Tensor> to_mask(const char* operation, TensorArray& array, py::handle object) {
  if (object.is_none() || THPVariable_Check(object.ptr())) {
    return object.cast<std::optional<at::Tensor>>();
  }
  const std::string name = array.name();
  return value_converter(c10::str(Call{operation, name}), object, at::kBool, array.device())
      .cast<at::Tensor>();
}

c10::IValue to_flag(py::handle object) {
  if (THPVariable_Check(object.ptr())) {
    return THPVariable_Unpack(object.ptr());
  }
  const bool is_bool = PyBool_Check(object.ptr()) ||
                       py::isinstance(object, py::module_::import("numpy").attr("bool_"));
  return is_bool ? c10::IValue(object.cast<bool>()) : c10::IValue("no flag");
}

int64_t to_dim(const Call& call, py::handle object) {
  return parse_integer(call, "dim", to_integer(object));
}

std::string to_text(const Call& call, const char* what, py::handle object) {
  TORCH_CHECK_TYPE(PyUnicode_Check(object.ptr()), call, "invalid argument: ", what,
                   " must be a str, got ", py::repr(object));
  return py::str(object);
}

std::optional<at::ScalarType> to_dtype(const Call& call, py::handle object) {
  if (object.is_none()) {
    return std::nullopt;
  }
  TORCH_CHECK_TYPE(THPDtype_Check(object.ptr()), call,
                   "invalid argument: dtype must be a torch.dtype, got ", py::repr(object));
  return reinterpret_cast<THPDtype*>(object.ptr())->scalar_type;
}

std::optional<at::Device> to_device(const Call& call, py::handle object) {
  if (object.is_none()) {
    return std::nullopt;
  }
  try {
    return py::module_::import("torch").attr("device")(object).cast<at::Device>();
  } catch (const py::error_already_set& error) {
    TORCH_CHECK_VALUE(false, call, "invalid argument: device ", py::repr(object), ": ",
                      py::str(error.value()));
  }
}

std::optional<std::vector<int64_t>> to_element_shape(const Call& call, py::handle object) {
  if (object.is_none()) {
    return std::nullopt;
  }
  c10::IValue shape = to_integers(object);
  if (shape.isTuple()) {
    std::vector<c10::IValue> lengths = shape.toTupleRef().elements().vec();
    std::replace_if(lengths.begin(), lengths.end(), std::mem_fn(&c10::IValue::isNone), -1);
    shape = c10::ivalue::Tuple::create(std::move(lengths));
  }
  return parse_integers(call, "element_shape", shape);
}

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

py::object state_to_python(const c10::IValue& state) {
  if (state.isTuple()) {
    return py::tuple(py::cast(c10::fmap(state.toTupleRef().elements(), state_to_python)));
  }
  return state.isTensor()   ? py::cast(state.toTensor())
         : state.isString() ? py::cast(state.toStringRef())
         : state.isBool()   ? py::cast(state.toBool())
         : state.isNone()   ? py::none()
                            : py::cast(state.toInt());
}

}  // namespace tensorarray::python
