#include "array/element_spec.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>

#include "array/interpreter.h"

namespace tensorarray {
namespace {

void check_dense_dtype(const Call& call, at::ScalarType dtype) {
  const auto number = static_cast<int>(dtype);
  TORCH_CHECK_TYPE(
      0 <= number && number < static_cast<int>(at::ScalarType::Undefined) && !at::isQIntType(dtype),
      call, "invalid argument: the dtype must be a torch.dtype that is not quantized");
}

// A fake tensor names a real device, but its memory is on the meta device.
bool is_fake(const at::Tensor& value) {
  return value.key_set().has(c10::DispatchKey::Python) && value.has_storage() &&
         value.storage().device().is_meta() && !value.device().is_meta();
}

}  // namespace

void ElementSpec::validate(const Call& call) const {
  if (dtype) {
    check_dense_dtype(call, *dtype);
  }
  if (!shape) {
    return;
  }
  uint64_t bytes = dtype ? at::elementSize(*dtype) : 1;
  for (const int64_t length : *shape) {
    TORCH_CHECK_VALUE(length >= -1, call, "invalid argument: element shape ", describe_shape(),
                      " has a negative length; only -1, for unknown, is allowed");
    const bool overflows =
        c10::mul_overflows(bytes, uint64_t(std::max<int64_t>(length, 1)), &bytes);
    TORCH_CHECK_VALUE(!overflows && bytes < INT64_MAX, call, "element shape ", describe_shape(),
                      " is too large");
  }
}

void ElementSpec::admit_type(const Call& call, const at::Tensor& value) {
  TORCH_CHECK_TYPE(
      value.defined() && value.layout() == at::kStrided && !value.is_nested(), call,
      "invalid argument: the value must be a dense tensor, not a sparse or nested one");
  TORCH_CHECK_TYPE(!is_fake(value), call,
                   "invalid argument: a real array cannot hold a fake tensor; build the array "
                   "inside the code that is traced");
  if (!dtype) {
    check_dense_dtype(call, value.scalar_type());
    dtype = value.scalar_type();
  }
  TORCH_CHECK_TYPE(value.scalar_type() == *dtype, call, "dtype mismatch: the array holds ",
                   dtype_name(*dtype), " but the value is ", dtype_name(value.scalar_type()),
                   "; convert it with .to()");
  if (!device) {
    device = value.device();
  }
  TORCH_CHECK_VALUE(value.device() == *device, call, "device mismatch: the array is on ", *device,
                    " but the value is on ", value.device(), "; move it with .to()");
}

void ElementSpec::admit_shape(const Call& call, at::IntArrayRef element_shape) {
  const auto fits = [](int64_t wanted, int64_t got) { return wanted == -1 || wanted == got; };
  TORCH_CHECK_VALUE(!shape || std::equal(shape->begin(), shape->end(), element_shape.begin(),
                                         element_shape.end(), fits),
                    call, "shape mismatch: the element shape is ", describe_shape(), " but got ",
                    element_shape);
  if (identical_shapes && !knows_shape()) {
    shape.emplace(element_shape);
  }
}

bool ElementSpec::knows_shape(size_t first) const {
  return shape && first <= shape->size() &&
         std::find(shape->begin() + first, shape->end(), -1) == shape->end();
}

std::string ElementSpec::describe_shape() const {
  return shape ? c10::str(at::IntArrayRef(*shape)) : "unknown";
}

at::TensorOptions ElementSpec::options() const {
  return at::TensorOptions(dtype ? *dtype : c10::get_default_dtype_as_scalartype())
      .device(device ? *device : interpreter.load()->default_device());
}

std::string dtype_name(at::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

at::Tensor zeros_of(at::IntArrayRef shape, const at::TensorOptions& options) {
  const at::ScalarType dtype = options.dtype().toScalarType();
  constexpr at::ScalarType kCommon[] = {at::kFloat,    at::kDouble,       at::kHalf,
                                        at::kBFloat16, at::kComplexFloat, at::kComplexDouble};
  if (at::isIntegralType(dtype, /*includeBool=*/true) ||
      std::count(std::begin(kCommon), std::end(kCommon), dtype) > 0) {
    return at::zeros(shape, options);
  }
  at::Tensor zeros = at::empty(shape, options);
  zeros.view(-1).view(at::kByte).zero_();
  return zeros;
}

at::DimVector stacked_shape(at::IntArrayRef element_shape, int64_t count, int64_t dim) {
  at::DimVector shape(element_shape);
  shape.insert(shape.begin() + dim, count);
  return shape;
}

}  // namespace tensorarray
