#include "kernels/join.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "array/element_spec.h"
#include "cuda/launchers.h"
#include "kernels/first_use.h"
#include "kernels/join_plan.h"
#include "kernels/page_faults.h"
#include "kernels/threads.h"

namespace tensorarray {
namespace {

CopyLayout copy_layout(const at::Tensor& value, at::IntArrayRef to_strides) {
  const int64_t item = value.element_size();
  CopyLayout layout{};
  layout.run_bytes = item;
  for (int64_t d = value.dim() - 1; d >= 0; --d) {
    const Offsets stride{value.stride(d) * item, to_strides[d] * item};
    if (layout.dims == 0 && stride.from == layout.run_bytes && stride.to == layout.run_bytes) {
      layout.run_bytes *= value.size(d);
    } else if (value.size(d) != 1) {
      layout.sizes[layout.dims] = value.size(d);
      layout.strides[layout.dims++] = stride;
    }
  }
  return layout;
}

struct JoinTables {
  std::vector<JoinPiece> pieces;
  std::vector<CopyLayout> layouts;
  int64_t tile_count = 0;
  bool equal_pieces = true;

  void add(const at::Tensor& value, char* to, at::IntArrayRef to_strides, bool is_one_run) {
    JoinPiece piece{static_cast<const char*>(value.const_data_ptr()),
                    to,
                    static_cast<int64_t>(value.nbytes()),
                    tile_count,
                    -1,
                    0};
    uint64_t misalignment = reinterpret_cast<uintptr_t>(piece.from) |
                            reinterpret_cast<uintptr_t>(piece.to) | piece.bytes | 16;
    if (!is_one_run) {
      const CopyLayout layout = copy_layout(value, to_strides);
      if (layouts.empty() || std::memcmp(&layout, &layouts.back(), sizeof(layout)) != 0) {
        layouts.push_back(layout);
      }
      piece.layout = static_cast<int32_t>(layouts.size() - 1);
      misalignment |= layout.run_bytes;
      for (int64_t d = 0; d < layout.dims; ++d) {
        misalignment |= layout.strides[d].from | layout.strides[d].to;
      }
    }
    piece.unit = static_cast<int32_t>(misalignment & -misalignment);
    equal_pieces &= pieces.empty() || piece.bytes == pieces.front().bytes;
    tile_count += (piece.bytes + kJoinTileBytes - 1) / kJoinTileBytes;
    pieces.push_back(piece);
  }

  JoinPlan plan() const {
    const auto count = static_cast<int64_t>(pieces.size());
    return {pieces.data(), layouts.data(), count, tile_count,
            equal_pieces ? tile_count / count : 0};
  }
};

void run_on_cpu(const JoinPlan& plan, int64_t total_bytes) {
  constexpr int64_t kBytesPerThread = 1 << 18;
  const int64_t grain = plan.tile_count / (total_bytes / kBytesPerThread + 1) + 1;
  parallel_for(0, plan.tile_count, grain, [&](int64_t first, int64_t last) {
    for (int64_t number = first; number < last; ++number) {
      const auto [piece, begin, end] = plan.tile(number);
      if (piece->layout < 0) {
        std::memcpy(piece->to + begin, piece->from + begin, end - begin);
        continue;
      }
      const CopyLayout& layout = plan.layouts[piece->layout];
      for (int64_t byte = begin; byte < end;) {
        const int64_t count = std::min(layout.run_bytes - byte % layout.run_bytes, end - byte);
        const Offsets offsets = layout.locate(byte);
        std::memcpy(piece->to + offsets.to, piece->from + offsets.from, count);
        byte += count;
      }
    }
  });
}

// ATen's loops beat a memcpy for each run when the runs are many and short.
bool suits_cpu(const at::Tensor& value, Join join) {
  constexpr int64_t kShortRunBytes = 64;
  int64_t run = 1;
  for (int64_t d = value.dim() - 1; d >= join.dim && (value.stride(d) == run || value.size(d) == 1);
       --d) {
    run *= value.size(d);
  }
  return run * value.element_size() >= kShortRunBytes || value.numel() <= 16 * run;
}

}  // namespace

bool join_kernel_accepts(at::TensorList values, Join join) {
  const at::Device device = values.front().device();
  const bool on_cpu = device.is_cpu();
  const c10::DispatchKeySet lazy(
      {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  const bool are_plain = !at::areAnyTensorSubclassLike(values) &&
                         std::all_of(values.begin(), values.end(), [&](const at::Tensor& value) {
                           return !value.key_set().has_any(lazy) && value.dim() <= kMaxJoinDims &&
                                  value.dtype() == values.front().dtype() &&
                                  value.device() == device && (!on_cpu || suits_cpu(value, join));
                         });
  // A captured graph would replay the upload of the tables after their memory is reused.
  return are_plain && (on_cpu || (device.is_cuda() && !cuda::is_capturing(device) &&
                                  !obstacle_to_kernels(device)));
}

at::Tensor join_kernel(at::TensorList values, Join join) {
  at::DimVector shape(values.front().sizes());
  if (join.stacks) {
    shape = stacked_shape(shape, values.size(), join.dim);
  } else {
    for (const at::Tensor& value : values.slice(1)) {
      TORCH_CHECK_VALUE(!c10::add_overflows(shape[0], value.size(0), &shape[0]),
                        "TensorArray.concat: the result is too large");
    }
  }
  at::Tensor result = at::empty(shape, values.front().options());
  if (result.numel() == 0) {
    return result;
  }

  prepare_to_fill(result);
  at::DimVector to_strides(result.strides());
  const int64_t step_bytes = to_strides[join.dim] * result.element_size();
  if (join.stacks) {
    to_strides.erase(to_strides.begin() + join.dim);
  }
  JoinTables tables;
  tables.pieces.reserve(values.size());
  auto* to = static_cast<char*>(result.mutable_data_ptr());
  for (const at::Tensor& value : values) {
    if (value.numel() > 0) {
      tables.add(value, to, to_strides, join.dim == 0 && value.is_contiguous());
    }
    to += step_bytes * (join.stacks ? 1 : value.size(0));
  }

  if (result.is_cpu()) {
    run_on_cpu(tables.plan(), result.nbytes());
  } else {
    cuda::join(tables.plan(), tables.layouts.size(), result.device());
  }
  return result;
}

}  // namespace tensorarray
