#pragma once

// How the threads of a generated kernel share its work.
//
// The work is cut into kRows rows, and each block owns kTile of them. So only a matmul needs other
// blocks. For that they form teams: each block keeps some columns of the weights, and makes those
// for all the team's rows.

namespace tensorarray::prelude {

// Strides count elements.
template <typename T>
struct Matrix {
  T* data;
  int row_stride;
  int column_stride;

  __device__ T& operator()(int row, int column) const {
    return data[row * row_stride + column * column_stride];
  }
};
using Input = Matrix<const float>;
using Output = Matrix<float>;

constexpr int kWarp = 32;

INLINE float* shared_memory() {
  extern __shared__ __align__(16) float dynamic_shared[];
  return dynamic_shared;
}

// Also makes what the team has written visible to all of it.
INLINE void wait_for_team() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <class T>
INLINE T exchanged_in_warp(T x, int distance) {
  return __shfl_xor_sync(~0u, x, distance);
}

template <class T>
INLINE Complex<T> exchanged_in_warp(Complex<T> z, int distance) {
  return {exchanged_in_warp(z.real, distance), exchanged_in_warp(z.imag, distance)};
}

// Each thread of the warp gets the total.
template <class T, class Function>
INLINE T combine_in_warp(T total, Function function) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    total = function(total, exchanged_in_warp(total, distance));
  }
  return total;
}

template <int kRows, int kTile, int kTeam, int kThreads>
struct Block {
  // Calls `work(item)` for those of `count` items that lie in the block's rows. kGroup threads take
  // each item together.
  template <int kPerRow, int kGroup, typename Work>
  static __device__ __forceinline__ void for_each(unsigned count, Work work) {
    constexpr unsigned kOwn = kTile * kPerRow;
    __builtin_assume(threadIdx.x < kThreads);
    for (unsigned own = threadIdx.x / kGroup; own < kOwn; own += kThreads / kGroup) {
      if (const unsigned item = blockIdx.x * kOwn + own; item < count) {
        work(item);
      }
    }
  }

  // The same for a kernel of one stage, in which an item is a row, but there may be more of them.
  template <int kGroup, typename Work>
  static __device__ __forceinline__ void for_any_count(int64_t count, Work work) {
    constexpr int64_t kInOneTurn = (kRows + kTile - 1) / kTile * kTile;
    if (const unsigned own = threadIdx.x / kGroup; own < kTile) {
      for (int64_t item = blockIdx.x * int64_t{kTile} + own; item < count; item += kInOneTurn) {
        work(item);
      }
    }
  }

  // Spreads [kCount, kColumns] items over the block's threads. `begin(row, column)` loads what an
  // item needs, and returns a function that does the rest. A thread begins up to kBatch items
  // before it finishes one, so that their loads wait for memory together.
  template <int kCount, int kColumns, int kBatch, typename Begin>
  static __device__ void spread(Begin begin) {
    constexpr int kTurns = (kCount * kColumns + kThreads - 1) / kThreads;
    constexpr int kBatches = (kTurns + kBatch - 1) / kBatch;
    constexpr int kEvenBatch = (kTurns + kBatches - 1) / kBatches;
    __builtin_assume(threadIdx.x < kThreads);
#pragma unroll 1
    for (unsigned batch = 0; batch < kBatches; ++batch) {
      in_turns<kCount * kColumns, kColumns, kEvenBatch>(batch * kEvenBatch * kThreads + threadIdx.x,
                                                        begin);
    }
  }

  // A thread with no item loads the last one, since a branch would keep the loads apart.
  template <unsigned kItems, unsigned kColumns, int kTurns, typename Begin>
  static __device__ __forceinline__ void in_turns(unsigned item, Begin begin) {
    const unsigned loaded = min(item, kItems - 1);
    const auto finish = begin(loaded / kColumns, loaded % kColumns);
    if constexpr (kTurns > 1) {
      in_turns<kItems, kColumns, kTurns - 1>(item + kThreads, begin);
    }
    if (item < kItems) {
      finish();
    }
  }

  // Copies [kCount, kColumns] from a corner of `from`, with zeros beyond its `rows` and `columns`.
  template <int kCount, int kColumns>
  static __device__ void copy_padded(float* to, Input from, int first_row, int rows,
                                     int first_column, int columns) {
    spread<kCount, kColumns, 16>([&](int r, int c) {
      const int row = first_row + r;
      const int column = first_column + c;
      const float value = from(min(row, rows - 1), min(column, columns - 1));
      return [=] { to[r * kColumns + c] = row < rows && column < columns ? value : 0; };
    });
  }

  // A block's share of a [kRows * kPerRow, kInner] by [kInner, kColumns] product, in full float32.
  // The other parameters are those of `MatmulShare` in loops/_compiler/targets/cuda_launch.py.
  template <int kPerRow, int kInner, int kColumns, int kDepth, int kWidth, int kGroup, int kSplits>
  struct Matmul {
    static constexpr int kQuads = kWidth / 4;

    float* weights;  // [kDepth, kWidth], in shared memory as is `scratch`.
    float* scratch;  // [kGroup, kDepth] of `a`, and then [kSplits, kGroup, kWidth] partial sums.

    static __device__ int first_column() { return blockIdx.x % kTeam * kWidth; }

    __device__ void load_weights(Input b) const {
      copy_padded<kDepth, kWidth>(weights, b, 0, kInner, first_column(), kColumns);
    }

    // result = a @ weights + addend. The addend may be the result itself.
    template <bool kAdds>
    __device__ void multiply(Output result, Input a, Input addend) const {
      float* sums = scratch + kGroup * kDepth;
      const int start = blockIdx.x / kTeam * kTeam * kTile * kPerRow;
      const int end = min(start + kTeam * kTile * kPerRow, kRows * kPerRow);
      for (int first = start; first < end; first += kGroup) {
        copy_padded<kGroup, kDepth>(scratch, a, first, end, 0, kInner);
        __syncthreads();
        for (unsigned part = threadIdx.x; part < kSplits * kQuads; part += kThreads) {
          sum_part(sums, part / kQuads, part % kQuads);
        }
        __syncthreads();
        spread<kGroup, kWidth, 4>([&](int g, int c) {
          const int row = first + g;
          const int column = first_column() + c;
          const float added = kAdds ? addend(min(row, end - 1), min(column, kColumns - 1)) : 0;
          float total = 0;
#pragma unroll
          for (int split = 0; split < kSplits; ++split) {
            total += sums[(split * kGroup + g) * kWidth + c];
          }
          return [=] {
            if (row < end && column < kColumns) {
              result(row, column) = total + added;
            }
          };
        });
      }
    }

    // Four columns of a group's rows, over every kSplits-th four of the inner dimension.
    __device__ void sum_part(float* sums, int split, int quad) const {
      float4 totals[kGroup] = {};
#pragma unroll 2
      for (int first = 0; first < kDepth; first += 4 * kSplits) {
        const int k = first + 4 * split;
        if (kDepth % (4 * kSplits) != 0 && k >= kDepth) {
          break;
        }
        float4 w[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          w[j] = reinterpret_cast<const float4*>(weights + (k + j) * kWidth)[quad];
        }
#pragma unroll
        for (int g = 0; g < kGroup; ++g) {
          const float4 a = *reinterpret_cast<const float4*>(scratch + g * kDepth + k);
          add_product(totals[g], a.x, w[0]);
          add_product(totals[g], a.y, w[1]);
          add_product(totals[g], a.z, w[2]);
          add_product(totals[g], a.w, w[3]);
        }
      }
#pragma unroll
      for (int g = 0; g < kGroup; ++g) {
        reinterpret_cast<float4*>(sums + (split * kGroup + g) * kWidth)[quad] = totals[g];
      }
    }

    static __device__ void add_product(float4& total, float a, float4 w) {
      total = {fmaf(a, w.x, total.x), fmaf(a, w.y, total.y), fmaf(a, w.z, total.z),
               fmaf(a, w.w, total.w)};
    }
  };
};

}  // namespace tensorarray::prelude
