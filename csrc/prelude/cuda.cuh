#pragma once

// All that the CUDA of loops/_compiler/targets/cuda.py includes. A value is a scalar here, so these
// are the plain forms of what vectors.h has. The elementary functions are CUDA's own.

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using int64_t = long;

#define INLINE static __device__ __forceinline__

namespace tensorarray::prelude {

template <class V>
using Element = V;
template <class V, class T>
using Like = T;

template <class V>
INLINE V splat(V x) {
  return x;
}

template <class To, class V>
INLINE To bits_as(V x) {
  To to;
  memcpy(&to, &x, sizeof(To));
  return to;
}

template <class To, class V>
INLINE To convert(V x) {
  return static_cast<To>(x);
}

template <class Mask, class V>
INLINE V where(Mask condition, V a, V b) {
  return condition ? a : b;
}

template <class Function, class V, class... Others>
INLINE V by_lane(Function function, V x, Others... others) {
  return function(x, others...);
}

template <class V, int64_t kStride>
INLINE V read_lanes(const V* from) {
  return *from;
}

template <int64_t kStride, class V>
INLINE void write_lanes(V* to, V x) {
  *to = x;
}

template <class V>
INLINE V greater_or_second(V a, V b) {
  return a > b ? a : b;
}

template <class V>
INLINE V less_or_second(V a, V b) {
  return a < b ? a : b;
}

template <class V>
INLINE V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}

// The address is computed as a number, since it may lie outside the buffer.
INLINE void prefetch(const void* near, int64_t bytes) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(reinterpret_cast<int64_t>(near) + bytes));
}

}  // namespace tensorarray::prelude

// Each of these builds on what comes before it.
// clang-format off
#include "prelude/operators.h"
#include "prelude/complex.h"
#include "prelude/linalg.h"
#include "prelude/sequences.h"
#include "prelude/cuda_block.cuh"
// clang-format on
