#include "array/arguments.h"

#include <algorithm>
#include <numeric>

#include "array/element_spec.h"

namespace tensorarray {
namespace {

std::string describe(const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    return c10::str("a ", dtype_name(tensor.scalar_type()), " tensor of shape ", tensor.sizes());
  }
  const bool is_short = value.isScalar() || value.isString() || value.isNone();
  return is_short ? c10::str(value) : value.tagKind();
}

std::vector<int64_t> to_host(const at::Tensor& integers) {
  if (integers.numel() == 1 && integers.scalar_type() == at::kLong) {
    return {integers.item<int64_t>()};
  }
  const at::Tensor host = integers.to(at::kCPU, at::kLong).contiguous();
  std::vector<int64_t> values(host.numel());
  if (host.has_storage() && host.storage().data() != nullptr) {
    std::copy_n(host.const_data_ptr<int64_t>(), values.size(), values.begin());
  } else {  // Under torch.func every result is a wrapper with no memory of its own.
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = host.view(-1)[i].item<int64_t>();
    }
  }
  if (integers.scalar_type() == at::kUInt64) {
    std::replace_if(values.begin(), values.end(), [](int64_t v) { return v < 0; }, INT64_MAX);
  }
  return values;
}

int64_t checked_index(const Call& call, int64_t index) {
  TORCH_CHECK_INDEX(index < kMaxSlots, call, "index ", index,
                    " is too large; an array holds at most ", kMaxSlots, " slots");
  return index;
}

}  // namespace

void check_index_tensor(const Call& call, const char* what, const at::Tensor& index, bool is_list) {
  TORCH_CHECK_TYPE(
      index.defined() && index.layout() == at::kStrided && !index.is_nested() && !index.is_meta(),
      call, "invalid argument: ", what, " must be a dense tensor that has data");
  TORCH_CHECK_TYPE(at::isIntegralType(index.scalar_type(), /*includeBool=*/false) &&
                       (is_list ? index.dim() == 1 : index.numel() == 1),
                   call, "invalid argument: ", what, " must be ",
                   is_list ? "a list of integers" : "one integer", ", got ", describe(index));
}

int64_t parse_integer(const Call& call, const char* what, const c10::IValue& value) {
  if (value.isInt()) {
    return value.toInt();
  }
  TORCH_CHECK_TYPE(value.isTensor(), call, "invalid argument: ", what, " must be an integer, got ",
                   describe(value));
  check_index_tensor(call, what, value.toTensor(), /*is_list=*/false);
  return to_host(value.toTensor()).front();
}

std::vector<int64_t> parse_integers(const Call& call, const char* what, const c10::IValue& values) {
  if (values.isTensor()) {
    check_index_tensor(call, what, values.toTensor(), /*is_list=*/true);
    return to_host(values.toTensor());
  }
  TORCH_CHECK_TYPE(values.isList() || values.isTuple(), call, "invalid argument: ", what,
                   " must be a list of integers, got ", describe(values));
  const c10::ArrayRef<c10::IValue> items =
      values.isList() ? values.toListRef() : values.toTupleRef().elements().asArrayRef();
  const std::string each = c10::str("each of ", what);
  std::vector<int64_t> parsed;
  parsed.reserve(items.size());
  for (const c10::IValue& item : items) {
    parsed.push_back(parse_integer(call, each.c_str(), item));
  }
  return parsed;
}

int64_t parse_index(const Call& call, const c10::IValue& index) {
  return checked_index(call, parse_integer(call, "index", index));
}

std::vector<int64_t> parse_indices(const Call& call, const c10::IValue& indices) {
  std::vector<int64_t> parsed = parse_integers(call, "indices", indices);
  for (const int64_t index : parsed) {
    checked_index(call, index);
  }
  return parsed;
}

void check_size(const Call& call, int64_t size) {
  TORCH_CHECK_VALUE(size <= kMaxSlots, call, "size ", size,
                    " is too large; an array holds at most ", kMaxSlots, " slots");
  TORCH_CHECK_VALUE(size >= 0, call, "invalid argument: size ", size, " is negative");
}

int64_t wrap_dim(const Call& call, int64_t dim, int64_t rank) {
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, call, "dim ", dim, " is out of range; expected ",
                    -rank, " to ", rank - 1);
  return dim < 0 ? dim + rank : dim;
}

std::vector<int64_t> slot_range(int64_t start, int64_t stop) {
  std::vector<int64_t> slots(std::max<int64_t>(stop - start, 0));
  std::iota(slots.begin(), slots.end(), start);
  return slots;
}

}  // namespace tensorarray
