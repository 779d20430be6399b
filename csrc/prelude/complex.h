#pragma once

// A complex number is a pair of reals. In memory they lie side by side, as in ATen. In registers
// each part has a vector of its own.

namespace tensorarray::prelude {

template <class V>
struct Complex {
  using Part = V;
  V real, imag;
};

template <class V>
constexpr bool kIsScalar = sizeof(V) == sizeof(Element<V>);

template <class V>
INLINE Complex<V> pair(V real, V imag) {
  return {real, imag};
}

template <class V>
INLINE Complex<V> negated(Complex<V> z) {
  return {-z.real, -z.imag};
}
template <class V>
INLINE Complex<V> plus(Complex<V> a, Complex<V> b) {
  return {a.real + b.real, a.imag + b.imag};
}
template <class V>
INLINE Complex<V> minus(Complex<V> a, Complex<V> b) {
  return {a.real - b.real, a.imag - b.imag};
}
template <class V>
INLINE Complex<V> times(Complex<V> a, Complex<V> b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
template <class V>
INLINE auto operator==(Complex<V> a, Complex<V> b) {
  return (a.real == b.real) & (a.imag == b.imag);
}
template <class V>
INLINE auto operator!=(Complex<V> a, Complex<V> b) {
  return (a.real != b.real) | (a.imag != b.imag);
}

template <class Mask, class V>
INLINE Complex<V> where(Mask mask, Complex<V> a, Complex<V> b) {
  return {where(mask, a.real, b.real), where(mask, a.imag, b.imag)};
}

template <class Z, class V>
INLINE Z with_precision_of(Complex<V> z) {
  return {convert<typename Z::Part>(z.real), convert<typename Z::Part>(z.imag)};
}

template <class V>
INLINE Complex<V> first_lanes(Complex<V> z, int count, Complex<V> rest) {
  return {first_lanes(z.real, count, rest.real), first_lanes(z.imag, count, rest.imag)};
}

template <class Z, int64_t kStride = 0, class T, class... Count>
INLINE Z load(const Complex<T>* from, Count... count) {
  using V = typename Z::Part;
  const T* parts = &from->real;
  if constexpr (kStride == 1 && !kIsScalar<V>) {
    Z z;
    read_pairs(parts, z.real, z.imag, count...);
    return z;
  } else {
    return {read_lanes<V, 2 * kStride>(parts, count...),
            read_lanes<V, 2 * kStride>(parts + 1, count...)};
  }
}

template <int64_t kStride = 0, class T, class V, class... Count>
INLINE void store(Complex<T>* to, Complex<V> z, Count... count) {
  T* parts = &to->real;
  if constexpr (kStride == 1 && !kIsScalar<V>) {
    write_pairs(parts, z.real, z.imag, count...);
  } else {
    write_lanes<2 * kStride>(parts, z.real, count...);
    write_lanes<2 * kStride>(parts + 1, z.imag, count...);
  }
}

}  // namespace tensorarray::prelude
