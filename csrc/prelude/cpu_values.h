#pragma once

// What generated code computes with on a CPU, within torch's process or without it.

// Each of these builds on those before it.
// clang-format off
#include "prelude/vectors.h"
#include "prelude/operators.h"
#include "prelude/complex.h"
#include "prelude/math.h"
#include "prelude/matmul.h"
#include "prelude/linalg.h"
#include "prelude/sequences.h"
// clang-format on

#ifdef __clang__
#define NOT_OPTIMIZED __attribute__((optnone))
#else
#define NOT_OPTIMIZED __attribute__((optimize("O0")))
#endif

namespace tensorarray::prelude {

// Only sums and products of complex numbers are ever taken.
template <class V, class Function>
INLINE Complex<Element<V>> combine_lanes(Complex<V> z, Function function) {
  if constexpr (kLanes<V> == 1) {
    return z;
  } else {
    const auto real = bits_as<Halves<V>>(z.real), imag = bits_as<Halves<V>>(z.imag);
    return combine_lanes(function(pair(real.low, imag.low), pair(real.high, imag.high)), function);
  }
}

// The address is computed as a number, since it may lie outside the buffer.
INLINE void prefetch(const void* near, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(near) + bytes));
}

}  // namespace tensorarray::prelude
