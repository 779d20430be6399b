#pragma once

#include <ATen/core/Tensor.h>

namespace tensorarray::loop {

// `target.copy_(source)` for a contiguous target. It is many times as fast as ATen where the
// source's first dimension is its innermost, as for `xs` that have their time axis last.
void copy_rows(const at::Tensor& target, const at::Tensor& source);

}  // namespace tensorarray::loop
