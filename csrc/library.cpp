// Registers the class and the operators with torch. Saved models embed these names and schemas,
// so they can be added to but never changed.

#include <ATen/ops/zeros.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "array/tensor_array.h"

namespace tensorarray {
namespace {

using at::Tensor;
using c10::IValue;
using Handle = TensorArray::Handle;
using Shape = std::optional<std::vector<int64_t>>;

void register_class(torch::Library& library) {
  using torch::arg;
  library.class_<TensorArray>("TensorArray")
      .def(torch::init([](std::optional<at::ScalarType> dtype, IValue size, bool dynamic_size,
                          bool clear_after_read, Shape element_shape, bool identical_element_shapes,
                          std::string name, std::optional<at::Device> device, bool overwrite,
                          bool contiguous) {
             return TensorArray::create(dtype, std::move(size), dynamic_size, clear_after_read,
                                        std::move(element_shape), identical_element_shapes,
                                        std::move(name), device, overwrite, contiguous);
           }),
           "",
           {arg("dtype") = arg::none(), arg("size") = 0, arg("dynamic_size") = false,
            arg("clear_after_read") = true, arg("element_shape") = arg::none(),
            arg("identical_element_shapes") = false, arg("name") = "", arg("device") = arg::none(),
            arg("overwrite") = false, arg("contiguous") = false})
      .def("write", &TensorArray::write_if, "",
           {arg("index"), arg("value"), arg("mask") = arg::none()})
      .def("read", &TensorArray::read, "", {arg("index")})
      .def("scatter", &TensorArray::scatter, "", {arg("indices"), arg("value")})
      .def("gather", &TensorArray::gather, "", {arg("indices")})
      .def("unstack", &TensorArray::unstack, "", {arg("value"), arg("dim") = 0})
      .def("stack", &TensorArray::stack, "", {arg("dim") = 0})
      .def("split", &TensorArray::split, "", {arg("value"), arg("lengths")})
      .def("concat", &TensorArray::concat)
      .def("size", &TensorArray::size)
      .def("close", &TensorArray::close)
      .def("length", &TensorArray::length)
      .def("append", &TensorArray::append_if, "", {arg("value"), arg("mask") = arg::none()})
      .def("get", &TensorArray::get, "", {arg("index")})
      .def("set", &TensorArray::set, "", {arg("index"), arg("value")})
      .def("slice", &TensorArray::slice, "", {arg("start"), arg("stop")})
      .def("read_rows", &TensorArray::read_rows, "", {arg("index")})
      .def("write_rows", &TensorArray::write_rows, "",
           {arg("index"), arg("value"), arg("mask") = arg::none()})
      .def("lengths", &TensorArray::lengths)
      .def("grad", &TensorArray::grad, "", {arg("source") = "gradients"})
      .def("grad_with_shape", &TensorArray::grad_with_shape, "", {arg("source"), arg("shape")})
      .def("retain_grad", &TensorArray::retain_grad, "", {arg("source") = "gradients"})
      .def("to", &TensorArray::to, "", {arg("device")})
      .def("detach", &TensorArray::detach)
      .def("dtype", &TensorArray::dtype)
      .def("device", &TensorArray::device)
      .def("element_shape", &TensorArray::element_shape)
      .def("name", &TensorArray::name)
      .def("closed", &TensorArray::closed)
      .def("repr", &TensorArray::repr)
      .def_pickle([](const Handle& array) { return array->save(); },
                  [](IValue state) { return TensorArray::load(state); });
}

// TensorFlow orders its operators by passing `flow` along. Here their declared side effects do
// that, so it is only checked and handed back.
const Tensor& checked(const char* operation, const Handle& handle, const Tensor& flow) {
  TORCH_CHECK_TYPE(flow.defined() && flow.dim() == 0 && flow.scalar_type() == at::kFloat,
                   (Call{operation, handle->name()}),
                   "invalid argument: flow must be the float32 scalar that create() returned");
  return flow;
}

std::tuple<Handle, Tensor> create(const IValue& size, at::ScalarType dtype, bool dynamic_size,
                                  bool clear_after_read, Shape element_shape,
                                  bool identical_element_shapes, std::string name) {
  return {TensorArray::create(dtype, size, dynamic_size, clear_after_read, std::move(element_shape),
                              identical_element_shapes, std::move(name), std::nullopt,
                              /*overwrite=*/false, /*contiguous=*/false),
          at::zeros({}, at::kFloat)};
}

Tensor write(const Handle& handle, const IValue& index, const Tensor& value, const Tensor& flow) {
  checked("write", handle, flow);
  handle->write(index, value);
  return flow;
}

Tensor read(const Handle& handle, const IValue& index, const Tensor& flow,
            std::optional<at::ScalarType> dtype) {
  checked("read", handle, flow);
  return handle->read_as(index, dtype);
}

template <typename Integers>
Tensor gather(const Handle& handle, Integers indices, const Tensor& flow) {
  checked("gather", handle, flow);
  return handle->gather(std::move(indices));
}

template <typename Integers>
Tensor scatter(const Handle& handle, Integers indices, const Tensor& value, const Tensor& flow) {
  checked("scatter", handle, flow);
  handle->scatter(std::move(indices), value);
  return flow;
}

std::tuple<Tensor, Tensor> concat(const Handle& handle, const Tensor& flow) {
  checked("concat", handle, flow);
  return handle->concat_with_lengths();
}

template <typename Integers>
Tensor split(const Handle& handle, const Tensor& value, Integers lengths, const Tensor& flow) {
  checked("split", handle, flow);
  handle->split(value, std::move(lengths));
  return flow;
}

int64_t size(const Handle& handle, const Tensor& flow) {
  checked("size", handle, flow);
  return handle->size();
}

std::tuple<Handle, Tensor> grad(const Handle& handle, const Tensor& flow, std::string source) {
  checked("grad", handle, flow);
  return {handle->grad(source), flow};
}

void close(const Handle& handle) {
  handle->close();
}

c10::FunctionSchema parse_schema(std::string text, c10::AliasAnalysisKind analysis) {
  const std::string placeholder = "Handle";
  for (size_t at; (at = text.find(placeholder)) != std::string::npos;) {
    text.replace(at, placeholder.size(), "__torch__.torch.classes.tensorarray.TensorArray");
  }
  return torch::schema(text.c_str(), analysis);
}

void register_operators(torch::Library& library) {
  // Without CONSERVATIVE, TorchScript takes these for pure, and reorders or drops them.
  const auto define = [&](const std::string& schema, auto function) {
    library.def(parse_schema(schema, c10::AliasAnalysisKind::CONSERVATIVE), function);
  };
  define(
      "create(Any size, ScalarType dtype, bool dynamic_size=False, bool clear_after_read=True, "
      "int[]? element_shape=None, bool identical_element_shapes=False, str name='') "
      "-> (Handle, Tensor)",
      &create);
  define("write(Handle handle, Any index, Tensor value, Tensor flow) -> Tensor", &write);
  define("read(Handle handle, Any index, Tensor flow, ScalarType? dtype=None) -> Tensor", &read);
  define("concat(Handle handle, Tensor flow) -> (Tensor, Tensor)", &concat);
  define("size(Handle handle, Tensor flow) -> int", &size);
  define("grad(Handle handle, Tensor flow, str source) -> (Handle, Tensor)", &grad);
  define("close(Handle handle) -> ()", &close);

  const auto define_with_integers = [&](auto example, std::string overload, std::string type) {
    using Integers = decltype(example);
    const std::string start = overload + "(Handle handle, ";
    define("gather" + start + type + " indices, Tensor flow) -> Tensor", &gather<Integers>);
    define("scatter" + start + type + " indices, Tensor value, Tensor flow) -> Tensor",
           &scatter<Integers>);
    define("split" + start + "Tensor value, " + type + " lengths, Tensor flow) -> Tensor",
           &split<Integers>);
  };
  // Python cannot pass an empty list as Any. It tries overloads in order, and Scalar[] lets a
  // bool or a float through unconverted, to be refused. TorchScript's lists take int[].
  define_with_integers(Tensor(), "", "Tensor");
  define_with_integers(at::ArrayRef<at::Scalar>(), ".scalars", "Scalar[]");
  define_with_integers(c10::List<int64_t>(), ".ints", "int[]");
}

// The calls that a loop makes at each step, for the public class alone.
//
// TorchScript moves nothing across a method call, so it could not merge several steps into one
// graph, as it does with a list. These operators say what they touch: `array`, the public object.
// Handles will not do, since TorchScript assumes that any two of them may be the same. Where two
// objects may come to share a handle, the class calls `_share` on them.
//
// `reads` is a Tensor[] and `writes` a bool[], and neither is used. Claiming to change a list that
// escapes keeps a call from being dropped as dead, error and all. Their types differ so that a read
// can pass a write to another array, and a list of tensors keeps a read in its place among in-place
// operations.
void register_step_operators(torch::Library& library) {
  const auto define = [&](const std::string& schema, auto function) {
    library.def(parse_schema(schema, c10::AliasAnalysisKind::FROM_SCHEMA), function);
  };
  using Object = const IValue&;
  define(
      "_write(Any(a!) array, Handle handle, Any index, Tensor(b -> *) value, Any(c! -> *) "
      "writes) -> ()",
      [](Object, const Handle& handle, const IValue& index, const Tensor& value, Object) {
        handle->write(index, value);
      });
  define(
      "_set(Any(a!) array, Handle handle, Any index, Tensor(b -> *) value, Any(c! -> *) writes) "
      "-> ()",
      [](Object, const Handle& handle, const IValue& index, const Tensor& value, Object) {
        handle->set(index, value);
      });
  define("_append(Any(a!) array, Handle handle, Tensor(b -> *) value, Any(c! -> *) writes) -> ()",
         [](Object, const Handle& handle, const Tensor& value, Object) { handle->append(value); });
  define(
      "_write_if(Any(a!) array, Handle handle, Any index, Tensor(b -> *) value, Any mask, "
      "Any(c! -> *) writes) -> ()",
      [](Object, const Handle& handle, const IValue& index, const Tensor& value, const IValue& mask,
         Object) { handle->write_if(index, value, mask); });
  define(
      "_append_if(Any(a!) array, Handle handle, Tensor(b -> *) value, Any mask, Any(c! -> *) "
      "writes) -> ()",
      [](Object, const Handle& handle, const Tensor& value, const IValue& mask, Object) {
        handle->append_if(value, mask);
      });
  define("_read(Any(a!) array, Handle handle, Any index, Any(b! -> *) reads) -> Tensor(*)",
         [](Object, const Handle& handle, const IValue& index, Object) {
           return handle->read(index);
         });
  define(
      "_get(Any(a!) array, Handle handle, Any index, Any(b! -> *) reads) -> Tensor(*)",
      [](Object, const Handle& handle, const IValue& index, Object) { return handle->get(index); });
  define("_share(Any(a! -> *) array) -> ()", [](Object) {});
}

}  // namespace

TORCH_LIBRARY(tensorarray, library) {
  register_class(library);
  register_operators(library);
  register_step_operators(library);
}

}  // namespace tensorarray
