#pragma once

// A value of generated CPU code is a scalar, or a vector of them. Each function here takes both.
// A bool is a mask in a vector: all ones or all zeros.

#include <stdint.h>

#define INLINE [[gnu::always_inline]] static inline

namespace tensorarray::prelude {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  using Type = T;
};
template <class T, int kCount>
using Vector = typename VectorOf<T, kCount>::Type;

template <class T>
T by_value(T);
template <class V, class = void>
struct ElementOf {
  using Type = V;
};
template <class V>
struct ElementOf<V, decltype(void(V{}[0]))> {
  using Type = decltype(by_value(V{}[0]));
};
template <class V>
using Element = typename ElementOf<V>::Type;
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);
// As many lanes as V has, of another type.
template <class V, class T>
using Like = Vector<T, kLanes<V>>;

template <class V>
INLINE V splat(Element<V> x) {
  if constexpr (kLanes<V> == 1) {
    return x;
  } else {
    return x - V{};  // Not +, which would lose the sign of -0.
  }
}

template <class To, class V>
INLINE To bits_as(V x) {
  return __builtin_bit_cast(To, x);
}

// Each lane as by static_cast.
template <class To, class V>
INLINE To convert(V x) {
  constexpr int kFrom = sizeof(Element<V>), kTo = sizeof(Element<To>);
  if constexpr (kLanes<V> == 1) {
    return static_cast<To>(x);
  } else if constexpr (kFrom * kTo == 4 && kFrom != kTo) {  // GCC does only a factor of 2 well.
    return convert<To>(convert<Like<V, int16_t>>(x));
  } else {
    return __builtin_convertvector(x, To);
  }
}

template <class Mask, class V>
INLINE V where(Mask mask, V a, V b) {
  return convert<decltype(a < b)>(mask) ? a : b;
}

// For what has no vector instruction.
template <class Function, class V, class... Others>
INLINE V by_lane(Function function, V x, Others... others) {
  if constexpr (kLanes<V> == 1) {
    return function(x, others...);
  } else {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes<V>; ++lane) {
      x[lane] = function(x[lane], others[lane]...);
    }
    return x;
  }
}

template <class V>
INLINE V lane_numbers() {
  static constexpr Element<V> kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  V numbers;
  __builtin_memcpy(&numbers, kNumbers, sizeof(V));
  return numbers;
}

// `x` in the first `count` lanes, and `rest` in the others.
template <class V>
INLINE V first_lanes(V x, int count, V rest) {
  using Numbers = decltype(x < rest);
  return lane_numbers<Numbers>() < splat<Numbers>(count) ? x : rest;
}

template <class V>
struct Halves {
  Vector<Element<V>, kLanes<V> / 2> low, high;
};

// Combines all lanes into one, by halves.
template <class V, class Function>
INLINE Element<V> combine_lanes(V x, Function function) {
  if constexpr (kLanes<V> == 1) {
    return x;
  } else {
    const auto halves = bits_as<Halves<V>>(x);
    return combine_lanes(function(halves.low, halves.high), function);
  }
}

// Lane n is lane kSource(n, kLanes<V>, kHalf) of `a` and `b` laid end to end.
template <int (*kSource)(int, int, int), int kHalf, class V, int... kKnown>
INLINE V shuffled(V a, V b) {
  if constexpr (sizeof...(kKnown) < kLanes<V>) {
    constexpr int kNext = kSource(sizeof...(kKnown), kLanes<V>, kHalf);
    return shuffled<kSource, kHalf, V, kKnown..., kNext>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kKnown...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){kKnown...});
#endif
  }
}
constexpr int every_other(int lane, int, int half) {
  return 2 * lane + half;
}
constexpr int by_turns(int lane, int lanes, int half) {
  return lane % 2 * lanes + (half * lanes + lane) / 2;
}
constexpr int backwards(int lane, int lanes, int) {
  return lanes - 1 - lane;
}

// The sanitizers cannot see into assembly.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kMayUseAssembly = false;
#else
constexpr bool kMayUseAssembly = true;
#endif

template <class V, int64_t kStride>
INLINE V read_lanes(const Element<V>* from) {
  if constexpr (kLanes<V> == 1 || kStride == 0) {
    return splat<V>(*from);
  } else if constexpr (kStride == 1) {
    V x;
    __builtin_memcpy(&x, from, sizeof(V));
    return x;
  } else if constexpr (kStride == -1) {
    const V x = read_lanes<V, 1>(from + 1 - kLanes<V>);
    return shuffled<backwards, 0>(x, x);
  } else {
    V x{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes<V>; ++lane) {
      x[lane] = from[lane * kStride];
    }
    return x;
  }
}

// The first `count` lanes, `stride` elements apart. The others are zero.
template <class V, int64_t kStride>
INLINE V read_lanes(const Element<V>* from, int count) {
  V x{};
  if (__builtin_constant_p(count) && count == kLanes<V>) {
    return read_lanes<V, kStride>(from);
  }
#ifdef __AVX512BW__
  if constexpr (kStride == 1 && kMayUseAssembly && sizeof(V) >= 16) {
    const uint16_t mask = (1 << count) - 1;
    const auto& memory = *reinterpret_cast<const char (*)[sizeof(V)]>(from);
    asm("vmovdqu%c3 %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(memory), "Yk"(mask), "i"(8 * sizeof(*from)));
    return x;
  }
#elif defined(__AVX2__)
  if constexpr (kStride == 1 && kMayUseAssembly && sizeof(*from) >= 4 && sizeof(V) >= 16) {
    using Numbers = decltype(x < x);
    const Numbers mask = lane_numbers<Numbers>() < splat<Numbers>(count);
    const auto& memory = *reinterpret_cast<const char (*)[sizeof(V)]>(from);
    asm("vmaskmovps %1, %2, %0" : "=x"(x) : "m"(memory), "x"(mask));
    return x;
  }
#endif
  if (kStride == 1 && count == kLanes<V>) {
    __builtin_memcpy(&x, from, sizeof(V));
    return x;
  }
  for (int lane = 0; lane < count; ++lane) {
    x[lane] = from[lane * kStride];
  }
  return x;
}

template <int64_t kStride, class V>
INLINE void write_lanes(Element<V>* to, V x) {
  if constexpr (kLanes<V> == 1 || kStride == 1) {
    __builtin_memcpy(to, &x, sizeof(V));
  } else {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes<V>; ++lane) {
      to[lane * kStride] = x[lane];
    }
  }
}

template <int64_t kStride, class V>
INLINE void write_lanes(Element<V>* to, V x, int count) {
  if (__builtin_constant_p(count) && count == kLanes<V>) {
    return write_lanes<kStride>(to, x);
  }
#ifdef __AVX512BW__
  if constexpr (kStride == 1 && kMayUseAssembly && sizeof(V) >= 16) {
    const uint16_t mask = (1 << count) - 1;
    auto& memory = *reinterpret_cast<char (*)[sizeof(V)]>(to);
    asm("vmovdqu%c3 %1, %0%{%2%}" : "+m"(memory) : "v"(x), "Yk"(mask), "i"(8 * sizeof(*to)));
    return;
  }
#endif
#if defined(__wasm__) && __clang_major__ < 15
  // Its optimizer never finishes if only some lanes of a constant are used.
  volatile V whole = x;
  x = whole;
#endif
  if constexpr (kStride != 1) {
    for (int lane = 0; lane < count; ++lane) {
      to[lane * kStride] = x[lane];
    }
  } else if (count == kLanes<V>) {
    __builtin_memcpy(to, &x, sizeof(V));
  } else {  // By halves, so that it takes few stores.
    constexpr int kHalf = kLanes<V> / 2;
    const auto halves = bits_as<Halves<V>>(x);
    const bool has_low = count >= kHalf;
    if (has_low) {
      __builtin_memcpy(to, &halves.low, sizeof(V) / 2);
    }
    if constexpr (kHalf > 1) {
      write_lanes<1>(to + has_low * kHalf, has_low ? halves.high : halves.low, count % kHalf);
    }
  }
}

// For elements that lie in pairs. `first` has the first of each.
template <class V>
INLINE void read_pairs(const Element<V>* from, V& first, V& second, int count = kLanes<V>) {
  const int left = 2 * count - kLanes<V>;
  const V low = read_lanes<V, 1>(from, left < 0 ? 2 * count : kLanes<V>);
  const V high = left > 0 ? read_lanes<V, 1>(from + kLanes<V>, left) : V{};
  first = shuffled<every_other, 0>(low, high);
  second = shuffled<every_other, 1>(low, high);
}

template <class V>
INLINE void write_pairs(Element<V>* to, V first, V second, int count = kLanes<V>) {
  const int left = 2 * count - kLanes<V>;
  const V low = shuffled<by_turns, 0>(first, second), high = shuffled<by_turns, 1>(first, second);
  write_lanes<1>(to, low, left < 0 ? 2 * count : kLanes<V>);
  if (left > 0) {
    write_lanes<1>(to + kLanes<V>, high, left);
  }
}

// a * b + c, rounded once where the processor can. The compiler never does that by itself here,
// since backward relies on getting the same bits when it computes a value again.
template <class V>
INLINE V fma(V a, V b, V c) {
#if defined(__FMA__) || defined(__aarch64__)
  constexpr bool kIsFloat = sizeof(Element<V>) == 4;
  if constexpr (kLanes<V> == 1) {
    return kIsFloat ? __builtin_fmaf(a, b, c) : __builtin_fma(a, b, c);
  } else {
#if __has_builtin(__builtin_elementwise_fma)
    return __builtin_elementwise_fma(a, b, c);
#elif defined(__FMA__)
    if constexpr (sizeof(V) == 16) {
      if constexpr (kIsFloat) {
        return __builtin_ia32_vfmaddps(a, b, c);
      } else {
        return __builtin_ia32_vfmaddpd(a, b, c);
      }
    } else if constexpr (sizeof(V) == 32) {
      if constexpr (kIsFloat) {
        return __builtin_ia32_vfmaddps256(a, b, c);
      } else {
        return __builtin_ia32_vfmaddpd256(a, b, c);
      }
    }
#ifdef __AVX512F__
    else if constexpr (kIsFloat) {
      return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
    } else {
      return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
    }
#endif
#else
    if constexpr (sizeof(V) != 16) {
      c = by_lane([](auto a, auto b, auto c) { return fma(a, b, c); }, a, b, c);
    } else if constexpr (kIsFloat) {
      asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    } else {
      asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    }
    return c;
#endif
  }
#else
  return a * b + c;
#endif
}

template <class V>
INLINE V sqrt(V x) {
  constexpr bool kIsFloat = sizeof(Element<V>) == 4;
  if constexpr (kLanes<V> == 1) {
    return kIsFloat ? __builtin_sqrtf(x) : __builtin_sqrt(x);
  } else {
#ifdef __AVX2__
    if constexpr (kIsFloat) {
      asm("vsqrtps %0, %0" : "+v"(x));
    } else {
      asm("vsqrtpd %0, %0" : "+v"(x));
    }
    return x;
#else
    if constexpr (sizeof(V) == 16) {
#if defined(__aarch64__)
      if constexpr (kIsFloat) {
        asm("fsqrt %0.4s, %0.4s" : "+w"(x));
      } else {
        asm("fsqrt %0.2d, %0.2d" : "+w"(x));
      }
      return x;
#elif defined(__SSE2__)
      if constexpr (kIsFloat) {
        return __builtin_ia32_sqrtps(x);
      } else {
        return __builtin_ia32_sqrtpd(x);
      }
#endif
    }
    return by_lane([](auto lane) { return sqrt(lane); }, x);
#endif
  }
}

// `a > b ? a : b` and its mirror, which GCC does not see as one instruction on vectors.
#ifdef __AVX2__
#define TENSORARRAY_CHOICE(name, comparison, instruction)                     \
  template <class V>                                                          \
  INLINE V name(V a, V b) {                                                   \
    if constexpr (kLanes<V> == 1 || Element<V>(0.5) == 0 || sizeof(V) < 16) { \
      a = a comparison b ? a : b;                                             \
    } else if constexpr (sizeof(Element<V>) == 4) {                           \
      asm(instruction "ps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));            \
    } else {                                                                  \
      asm(instruction "pd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));            \
    }                                                                         \
    return a;                                                                 \
  }
#else
#define TENSORARRAY_CHOICE(name, comparison, instruction) \
  template <class V>                                      \
  INLINE V name(V a, V b) {                               \
    return a comparison b ? a : b;                        \
  }
#endif
TENSORARRAY_CHOICE(greater_or_second, >, "vmax")
TENSORARRAY_CHOICE(less_or_second, <, "vmin")

}  // namespace tensorarray::prelude
