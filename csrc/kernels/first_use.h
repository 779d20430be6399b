#pragma once

#include <c10/core/Device.h>

namespace tensorarray {

// Why the join and transfer kernels cannot run on this CPU or GPU, or null if they can. The first
// call for a GPU compares them with ATen on small inputs, and warns if they differ.
const char* obstacle_to_kernels(c10::Device device);

}  // namespace tensorarray
