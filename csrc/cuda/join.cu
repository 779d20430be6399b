#include "cuda/kernels.h"
#include "cuda/words.cuh"

namespace tensorarray::cuda {
namespace {

template <typename Word>
__device__ void copy_run(const JoinTile& tile) {
  constexpr int kLoadsInFlight = 4;
  const auto* from = reinterpret_cast<const Word*>(tile.piece->from + tile.begin);
  auto* to = reinterpret_cast<Word*>(tile.piece->to + tile.begin);
  const int count = static_cast<int>((tile.end - tile.begin) / sizeof(Word));
  for (int first = threadIdx.x; first < count; first += kLoadsInFlight * kThreads) {
    Word words[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (first + k * kThreads < count) {
        words[k] = from[first + k * kThreads];
      }
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (first + k * kThreads < count) {
        to[first + k * kThreads] = words[k];
      }
    }
  }
}

template <typename Word>
__device__ void copy_strided(const JoinTile& tile, const CopyLayout& layout) {
  constexpr int64_t kWord = sizeof(Word);
  for (int64_t byte = tile.begin + threadIdx.x * kWord; byte < tile.end; byte += kThreads * kWord) {
    const Offsets offsets = layout.locate(byte);
    *reinterpret_cast<Word*>(tile.piece->to + offsets.to) =
        *reinterpret_cast<const Word*>(tile.piece->from + offsets.from);
  }
}

// A block takes one tile at a time, so its threads agree on the word size and the layout.
__global__ void __launch_bounds__(kThreads) join_tiles(JoinPlan plan) {
  for (int64_t number = blockIdx.x; number < plan.tile_count; number += gridDim.x) {
    const JoinTile tile = plan.tile(number);
    with_word(tile.piece->unit, [&](auto word) {
      if (tile.piece->layout < 0) {
        copy_run<decltype(word)>(tile);
      } else {
        copy_strided<decltype(word)>(tile, plan.layouts[tile.piece->layout]);
      }
    });
  }
}

}  // namespace

bool has_code_for_the_current_device() {
  cudaFuncAttributes attributes;
  const bool is_found = cudaFuncGetAttributes(&attributes, join_tiles) == cudaSuccess;
  if (!is_found) {
    static_cast<void>(cudaGetLastError());  // Or the next launch would be blamed for it.
  }
  return is_found;
}

cudaError_t launch_join(const JoinPlan& plan, cudaStream_t stream) {
  return launch_blocks(join_tiles, plan.tile_count, stream, plan);
}

}  // namespace tensorarray::cuda
