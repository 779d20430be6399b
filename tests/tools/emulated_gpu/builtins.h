#pragma once

// What csrc/prelude and the generated source need of CUDA, for the host's compiler.

#include "keywords.h"

#define __builtin_assume assert
#define assert(condition) ((condition) ? void() : emulator::fail(#condition))
#define memcpy __builtin_memcpy
#define dynamic_shared (*shared_of_the_block)
// The other piece of assembly is a prefetch.
#define asm
#define volatile(text, ...) \
  (__builtin_strstr(#text, "barrier.cluster") ? emulator::wait_for_team() : void())

template <typename T>
T min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, unsigned distance) {
  int64_t word = 0;
  memcpy(&word, &value, sizeof(T));
  word = emulator::exchange_in_warp(word, distance);
  memcpy(&value, &word, sizeof(T));
  return value;
}

// Not from <math.h>, which takes longer to compile than a kernel.
#define FROM_LIBRARY(name)                                                                      \
  template <typename T, typename... Others>                                                     \
  T name(T x, Others... others) {                                                               \
    return sizeof(T) == 4 ? __builtin_##name##f(x, others...) : __builtin_##name(x, others...); \
  }
#define EACH_OF_FOUR(a, b, c, d) FROM_LIBRARY(a) FROM_LIBRARY(b) FROM_LIBRARY(c) FROM_LIBRARY(d)
EACH_OF_FOUR(acos, acosh, asin, asinh)
EACH_OF_FOUR(atan, atan2, atanh, ceil)
EACH_OF_FOUR(cos, cosh, erf, erfc)
EACH_OF_FOUR(exp, exp2, expm1, floor)
EACH_OF_FOUR(fmod, hypot, lgamma, log)
EACH_OF_FOUR(log10, log1p, log2, nearbyint)
EACH_OF_FOUR(pow, sin, sinh, sqrt)
EACH_OF_FOUR(tan, tanh, trunc, fma)
#define fmaf fma
