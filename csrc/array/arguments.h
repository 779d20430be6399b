#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "array/call.h"
#include "kernels/slot_state.h"

namespace tensorarray {

// Sizes and indices arrive as IValues, so that one check serves Python, TorchScript and C++,
// and no caller's conversion turns a float or a bool into an int first.

// An int, or an integer tensor with one element.
int64_t parse_integer(const Call& call, const char* what, const c10::IValue& value);
// A list or tuple of the above, or a one-dimensional integer tensor.
std::vector<int64_t> parse_integers(const Call& call, const char* what, const c10::IValue& values);

// The same, below kMaxSlots.
int64_t parse_index(const Call& call, const c10::IValue& index);
std::vector<int64_t> parse_indices(const Call& call, const c10::IValue& indices);

void check_size(const Call& call, int64_t size);
void check_index_tensor(const Call& call, const char* what, const at::Tensor& index, bool is_list);

// `dim` as a position from 0 to rank - 1.
int64_t wrap_dim(const Call& call, int64_t dim, int64_t rank);

// start, start + 1, ..., stop - 1.
std::vector<int64_t> slot_range(int64_t start, int64_t stop);

}  // namespace tensorarray
