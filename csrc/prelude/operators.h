#pragma once

// The types and operators that CPU and CUDA code share. Each target's own file comes first, and
// says what a value is: `Element`, `Like`, `splat`, `convert`, `where` and so on.
//
// Arithmetic is done in float, double, int32_t and int64_t. The other types exist only in memory.
// A value that stands for one of them is `rounded` after each operator, as ATen's results are.

namespace tensorarray::prelude {

enum class Bool : uint8_t {};
enum class BFloat16 : uint16_t {};
enum class Half : uint16_t {};

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;
template <class V>
constexpr bool kIsFloating = kIsSame<Element<V>, float> || kIsSame<Element<V>, double>;

template <class Stored>
struct RawOf {
  using Type = Stored;
};
template <>
struct RawOf<Bool> {
  using Type = uint8_t;
};
template <>
struct RawOf<BFloat16> {
  using Type = uint16_t;
};
template <>
struct RawOf<Half> {
  using Type = uint16_t;
};
template <class Stored>
using Raw = typename RawOf<Stored>::Type;

template <int kBytes>
struct IntegerOf {
  using Type = int32_t;
  using Unsigned = unsigned;
};
template <>
struct IntegerOf<8> {
  using Type = int64_t;
  using Unsigned = unsigned long long;
};
template <class V>
using Bits = Like<V, typename IntegerOf<sizeof(Element<V>)>::Type>;

// Integers wrap around, as ATen's do. The overflow of signed ones is undefined, and NVRTC has no
// -fwrapv, so the arithmetic is done in the unsigned type of the same width.
template <class V>
INLINE auto wrapping(V x) {
  if constexpr (kIsFloating<V>) {
    return x;
  } else {
    return convert<Like<V, typename IntegerOf<sizeof(Element<V>)>::Unsigned>>(x);
  }
}

template <class V>
INLINE V negated(V x) {
  return convert<V>(-wrapping(x));
}
template <class V>
INLINE V plus(V a, V b) {
  return convert<V>(wrapping(a) + wrapping(b));
}
template <class V>
INLINE V minus(V a, V b) {
  return convert<V>(wrapping(a) - wrapping(b));
}
template <class V>
INLINE V times(V a, V b) {
  return convert<V>(wrapping(a) * wrapping(b));
}
template <class V>
INLINE V shifted_left(V x, V count) {
  return convert<V>(wrapping(x) << wrapping(count));
}

template <class V>
INLINE V from_bits(Element<Bits<V>> bits) {
  return bits_as<V>(splat<Bits<V>>(bits));
}

template <class V>
INLINE Bits<V> sign_bit() {
  return bits_as<Bits<V>>(splat<V>(-0.0));
}

template <class V>
INLINE V abs(V x) {
  if constexpr (kIsFloating<V>) {
    return bits_as<V>(bits_as<Bits<V>>(x) & ~sign_bit<V>());
  } else {
    return where(x < 0, negated(x), x);
  }
}

template <class V>
INLINE V copysign(V magnitude, V sign) {
  return bits_as<V>(bits_as<Bits<V>>(abs(magnitude)) | (bits_as<Bits<V>>(sign) & sign_bit<V>()));
}

// These two pass NaN on.
template <class V>
INLINE V maximum(V a, V b) {
  return where(a != a, a, greater_or_second(a, b));
}
template <class V>
INLINE V minimum(V a, V b) {
  return where(a != a, a, less_or_second(a, b));
}

// Integer division never traps. The CPU checks for zero beforehand, as ATen does there.
template <class V>
INLINE V quotient(V a, V b) {
  return by_lane([](auto a, auto b) { return b == 0 || b == -1 ? times(a, b) : a / b; }, a, b);
}
template <class V>
INLINE V modulo(V a, V b) {
  return by_lane([](auto a, auto b) { return b == 0 || b == -1 ? 0 : a % b; }, a, b);
}

template <class V>
INLINE V half_to_float(Bits<V> half) {
  const Bits<V> magnitude = (half & 0x7fff) << 13;
  // A subnormal half is the distance of a normal float from 2^-14.
  const V small = bits_as<V>(magnitude + (113 << 23)) - 0x1p-14f;
  const V normal = bits_as<V>(magnitude + (112 << 23));
  const V special = bits_as<V>(magnitude | 0x7f800000);
  const V x = where(magnitude < (1 << 23), small, where(magnitude < (31 << 23), normal, special));
  return bits_as<V>(bits_as<Bits<V>>(x) | shifted_left(half >> 15, splat<Bits<V>>(31)));
}

template <class V>
INLINE Bits<V> float_to_half(V x) {
  using I = Bits<V>;
  const I bits = bits_as<I>(abs(x));
  // Adding one half leaves a multiple of 2^-24, which is a subnormal half's unit, in the low bits.
  const I small = bits_as<I>(abs(x) + 0.5f) - (126 << 23);
  const I normal = (bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const I special = where(x != x, splat<I>(0x7e00), splat<I>(0x7c00));
  const I half = where(bits < (113 << 23), small, where(bits < (143 << 23), normal, special));
  return half | ((bits_as<I>(x) >> 16) & 0x8000);
}

template <class Stored, class V>
INLINE V from_memory(Like<V, Raw<Stored>> raw) {
  if constexpr (kIsSame<Stored, Bool>) {
    return convert<V>(convert<Like<V, int32_t>>(raw) != 0);
  } else if constexpr (kIsSame<Stored, BFloat16>) {
    return bits_as<V>(wrapping(convert<Bits<V>>(raw)) << 16);
  } else if constexpr (kIsSame<Stored, Half>) {
    return half_to_float<V>(convert<Bits<V>>(raw));
  } else {
    return convert<V>(raw);
  }
}

// `x` must be rounded already.
template <class Stored, class V>
INLINE Like<V, Raw<Stored>> to_memory(V x) {
  using To = Like<V, Raw<Stored>>;
  if constexpr (kIsSame<Stored, Bool>) {
    return convert<To>(convert<Like<V, int32_t>>(x) & 1);
  } else if constexpr (kIsSame<Stored, BFloat16>) {
    return convert<To>(bits_as<Bits<V>>(x) >> 16);
  } else if constexpr (kIsSame<Stored, Half>) {
    return convert<To>(float_to_half(x));
  } else {
    return convert<To>(x);
  }
}

// The nearest value that `Stored` can hold. Integers wrap around.
template <class Stored, class V>
INLINE V rounded(V x) {
  if constexpr (kIsSame<Stored, BFloat16>) {
    const Bits<V> bits = bits_as<Bits<V>>(x);
    const V nearest = bits_as<V>(plus(bits, 0x7fff + ((bits >> 16) & 1)) & -0x10000);
    return where(x != x, from_bits<V>(0x7fc00000), nearest);
  } else if constexpr (kIsSame<Stored, Half>) {
    return half_to_float<V>(float_to_half(x));
  } else if constexpr (kIsSame<Stored, uint8_t>) {
    return x & 0xff;
  } else {
    constexpr int kUnused = 32 - 8 * sizeof(Stored);
    return shifted_left(x, splat<V>(kUnused)) >> kUnused;
  }
}

// These two take a `count` where only the first lanes of a vector matter.
template <class V, int64_t kStride = 0, class Stored, class... Count>
INLINE V load(const Stored* from, Count... count) {
  const auto* raw = reinterpret_cast<const Raw<Stored>*>(from);
  return from_memory<Stored, V>(read_lanes<Like<V, Raw<Stored>>, kStride>(raw, count...));
}

template <int64_t kStride = 0, class Stored, class V, class... Count>
INLINE void store(Stored* to, V x, Count... count) {
  write_lanes<kStride>(reinterpret_cast<Raw<Stored>*>(to), to_memory<Stored>(x), count...);
}

}  // namespace tensorarray::prelude
