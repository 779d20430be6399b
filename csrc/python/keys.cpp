// The keys by which a warm call of a loop finds what an earlier one has worked out. In Python,
// reading the type of each tensor would take longer than a short loop.

#include "python/keys.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/python_variable.h>

#include <string>

namespace tensorarray::python {
namespace {

class Key {
 public:
  Key() { put(c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled()); }

  // Returns false at anything but plain tensors, numbers, None and Python's own containers.
  bool add(PyObject* tree, bool is_stacked, py::list& tensors, int depth = 0) {
    if (THPVariable_CheckExact(tree)) {
      tensors.append(tree);
      return add_tensor(THPVariable_Unpack(tree), is_stacked);
    }
    if (depth > kDeepestTree) {
      return false;
    }
    put(Py_TYPE(tree));
    if (PyTuple_CheckExact(tree) || PyList_CheckExact(tree)) {
      put(PySequence_Fast_GET_SIZE(tree));
      for (Py_ssize_t n = 0; n < PySequence_Fast_GET_SIZE(tree); ++n) {
        if (!add(PySequence_Fast_GET_ITEM(tree, n), is_stacked, tensors, depth + 1)) {
          return false;
        }
      }
      return true;
    }
    if (PyDict_CheckExact(tree)) {
      put(PyDict_GET_SIZE(tree));
      for (const auto& [name, item] : py::reinterpret_borrow<py::dict>(tree)) {
        if (!add_name(name.ptr()) || !add(item.ptr(), is_stacked, tensors, depth + 1)) {
          return false;
        }
      }
      return true;
    }
    return tree == Py_None || add_number(tree);
  }

  py::bytes bytes() const { return bytes_; }

 private:
  static constexpr int kDeepestTree = 16;  // A list may hold itself.

  template <typename... Values>
  void put(Values... values) {
    (bytes_.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
  }

  bool add_tensor(const at::Tensor& tensor, bool is_stacked) {
    if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.dim() < is_stacked ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
      return false;
    }
    put(THPVariableClass, tensor.scalar_type(), tensor.device().type(), tensor.device().index(),
        tensor.requires_grad(), tensor.dim());
    bool has_contiguous_rows = true;
    int64_t stride = 1;
    for (int64_t dim = tensor.dim() - 1; dim >= is_stacked; --dim) {
      put(tensor.size(dim));
      has_contiguous_rows &= tensor.size(dim) == 1 || tensor.stride(dim) == stride;
      stride *= tensor.size(dim);
    }
    put(is_stacked && (has_contiguous_rows || tensor.numel() == 0));
    return true;
  }

  bool add_name(PyObject* name) {
    if (!PyUnicode_CheckExact(name)) {
      return false;
    }
    const Py_ssize_t size = PyUnicode_GET_LENGTH(name) * PyUnicode_KIND(name);
    put(PyUnicode_GET_LENGTH(name), size);
    bytes_.append(static_cast<const char*>(PyUnicode_DATA(name)), size);
    return true;
  }

  bool add_number(PyObject* number) {
    if (PyFloat_CheckExact(number)) {
      put(PyFloat_AS_DOUBLE(number));
      return true;
    }
    if (!PyLong_CheckExact(number) && !PyBool_Check(number)) {
      return false;
    }
    int overflows = 0;
    put(PyLong_AsLongLongAndOverflow(number, &overflows));
    return overflows == 0;
  }

  std::string bytes_;
};

// The key, and the tensors of each tree. Two calls have one key if they differ only in the elements
// of their tensors, and in the first size of those in `stacked`. A tracer's tensors have none.
py::object describe(const py::handle whole, const py::handle stacked) {
  Key key;
  py::list tensors, stacked_tensors;
  if (c10::impl::TorchDispatchModeTLS::any_modes_set() || !key.add(whole.ptr(), false, tensors) ||
      !key.add(stacked.ptr(), true, stacked_tensors)) {
    return py::make_tuple(py::none(), py::list(), py::list());
  }
  return py::make_tuple(key.bytes(), tensors, stacked_tensors);
}

// Python's own stamp, which no class has again after a change of its attributes. 0 is none.
unsigned class_version(const py::type& type) {
  auto* const object = reinterpret_cast<PyTypeObject*>(type.ptr());
#if PY_VERSION_HEX < 0x030D0000
  if (!PyType_HasFeature(object, Py_TPFLAGS_VALID_VERSION_TAG)) {
    return 0;
  }
#endif
  return object->tp_version_tag;
}

}  // namespace

void add_key_functions(py::module_& module) {
  module.def("describe", &describe);
  module.def("class_version", &class_version);
}

}  // namespace tensorarray::python
