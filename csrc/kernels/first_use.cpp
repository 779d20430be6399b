#include "kernels/first_use.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>
#include <atomic>
#include <limits>

#include "cuda/launchers.h"
#include "kernels/join.h"
#include "kernels/transfer.h"

namespace tensorarray {
namespace {

enum class Verdict : uint8_t { Untried, Agrees, Differs };

// By a device's index, which starts at -1.
std::array<std::atomic<Verdict>, std::numeric_limits<c10::DeviceIndex>::max() + 2> verdicts;

// Neither copy blocks, since torch's sync debug mode would blame the user's call for the wait.
at::Tensor uploaded(const at::Tensor& tensor, c10::Device device) {
  return tensor.to(device, tensor.scalar_type(), /*non_blocking=*/true, /*copy=*/true);
}

bool is_equal(const at::Tensor& on_gpu, const at::Tensor& wanted) {
  const at::Tensor got = on_gpu.to(wanted.options(), /*non_blocking=*/true);
  cuda::wait_for_current_stream(on_gpu.device());
  return got.equal(wanted);
}

bool join_agrees(const at::Tensor& x, c10::Device device) {
  const std::vector<at::Tensor> pieces = uploaded(x, device).unbind();
  return is_equal(join_kernel(pieces, {true, 0}), x) &&
         is_equal(join_kernel(pieces, {true, 1}), at::stack(x.unbind(), 1));
}

// Writes each row of `x` to other slots, reads it back, and adds its first item once more.
bool transfer_agrees(const at::Tensor& x, c10::Device device) {
  const int64_t size = x.size(0) + 1, columns = x.size(1);
  const at::Tensor index =
      at::arange(x.size(0)).unsqueeze(1).add(at::arange(columns)).remainder(size);
  const at::Tensor places = index.unsqueeze(2).expand_as(x);
  const at::Tensor zeros = x.new_zeros({size, columns, x.size(2)});
  const at::Tensor written = zeros.scatter(0, places, x);

  const Block block{uploaded(zeros, device),
                    uploaded(index.new_zeros({size, columns}, at::kInt), device),
                    uploaded(index.new_zeros({columns}), device)};
  const Selection selection = Selection::of(uploaded(index, device));
  const at::Tensor dense = uploaded(x, device), read = uploaded(x.new_zeros(x.sizes()), device);
  transfer(block, size, Access::Write, selection, dense);
  transfer(block, size, Access::Read, selection, read);
  if (!is_equal(block.values, written) || !is_equal(read, x) ||
      !is_equal(block.lengths, index.amax(0).add(1))) {
    return false;
  }
  if (!x.is_floating_point()) {
    return true;
  }
  add_along_trail(block.values, selection.index.narrow(0, 0, 1), dense.narrow(0, 0, 1));
  return is_equal(block.values, written.scatter_add(0, places.narrow(0, 0, 1), x));
}

bool kernels_agree_with_aten(c10::Device device) {
  // None of the caller's modes, transforms and tracers may see this.
  const c10::InferenceMode normal_mode(false);
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  // With these dtypes, the two widths give words of every size. All sums are exact.
  for (const at::ScalarType dtype :
       {at::kByte, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    for (const int64_t width : {67, 64}) {
      const at::Tensor x = at::arange(15 * width).remainder(101).to(dtype).view({3, 5, width});
      if (!join_agrees(x, device) || !transfer_agrees(x, device)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

const char* obstacle_to_kernels(c10::Device device) {
  if (device.is_cpu()) {
    return nullptr;
  }
  if (!cuda::kBuilt) {
    return "this build lacks them; install the CUDA toolkit (nvcc) of the same major version as "
           "torch.version.cuda, set CUDA_HOME to it, and import torch_tensorarray again, without "
           "TORCH_TENSORARRAY_CUDA=0";
  }
  std::atomic<Verdict>& verdict = verdicts[device.index() + 1];
  if (verdict == Verdict::Untried) {
    if (cuda::is_capturing(device)) {
      return "they are checked at their first use, which a CUDA graph cannot capture; make a "
             "contiguous array on that GPU before the capture";
    }
    cuda::wait_for_current_stream(device);  // An earlier failure must not pass for missing code.
    if (!cuda::has_code_for(device)) {      // Not remembered, since it may be for a lack of memory.
      return "this build lacks them for that GPU; add its compute capability to "
             "TORCH_CUDA_ARCH_LIST, and import torch_tensorarray again";
    }
    const Verdict found = kernels_agree_with_aten(device) ? Verdict::Agrees : Verdict::Differs;
    if (verdict.exchange(found) != found && found == Verdict::Differs) {
      TORCH_WARN("torch_tensorarray: the array's kernels disagree with ATen on ", device,
                 ", so stack, gather and concat use ATen there, and contiguous arrays are refused");
    }
  }
  return verdict == Verdict::Agrees
             ? nullptr
             : "they disagree with ATen on that GPU; use the default storage (contiguous=False)";
}

}  // namespace tensorarray
