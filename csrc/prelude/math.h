#pragma once

// The CPU's elementary functions, for floats and doubles. Each keeps its relative accuracy near
// zero, passes NaN on, and gives a scalar the same bits as a lane of a vector.

namespace tensorarray::prelude {

// A constant of V's type, which may differ between the two precisions.
template <class V>
INLINE V constant(double as_float, double as_double) {
  return splat<V>(sizeof(Element<V>) == 4 ? as_float : as_double);
}
template <class V>
INLINE V constant(double x) {
  return splat<V>(x);
}
template <class V>
constexpr int by_precision(int as_float, int as_double) {
  return sizeof(Element<V>) == 4 ? as_float : as_double;
}
template <class V>
constexpr int kFractionBits = by_precision<V>(23, 52);

// Adding it to a number leaves the nearest integer in the low bits.
template <class V>
INLINE V rounder() {
  return constant<V>(0x1.8p23, 0x1.8p52);
}
// ln 2 in two parts. The first has few bits, so that its multiples are exact.
template <class V>
INLINE V ln2_high() {
  return constant<V>(0.693359375, 0x1.62e42feep-1);
}
template <class V>
INLINE V ln2_low() {
  return constant<V>(-2.12194440e-4, 0x1.a39ef35793c76p-33);
}

template <class V>
INLINE V within(V x, V low, V high) {
  return greater_or_second(low, less_or_second(high, x));
}

template <class V>
INLINE V power_of_two(Bits<V> n) {
  return bits_as<V>((n + by_precision<V>(127, 1023)) << kFractionBits<V>);
}

constexpr double factorial(int n) {
  return n == 0 ? 1 : n * factorial(n - 1);
}
constexpr double exp_term(int k) {
  return 1 / factorial(k + 2);
}
constexpr double log_term(int k) {
  return 2.0 / (2 * k + 3);
}
constexpr double sin_term(int k) {
  return (k % 2 ? -1 : 1) / factorial(2 * k + 1);
}
constexpr double cos_term(int k) {
  return (k % 2 ? -1 : 1) / factorial(2 * k);
}
constexpr double atan_term(int k) {
  return (k % 2 ? -1.0 : 1.0) / (2 * k + 1);
}
constexpr double erf_term(int k) {
  return 1.1283791670955126 * atan_term(k) / factorial(k);
}
constexpr double erf_tail_term(int k) {
  constexpr double kTerms[] = {0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429};
  return kTerms[k];
}

constexpr int greatest_power_of_two_below(int n) {
  return n <= 2 ? 1 : 2 * greatest_power_of_two_below((n + 1) / 2);
}

template <int kPower, class V>
INLINE V squared_to(V x) {
  if constexpr (kPower == 1) {
    return x;
  } else {
    return squared_to<kPower / 2>(x * x);
  }
}

// The sum of kTerm(k) x^k. Estrin's scheme takes it by halves, which do not wait for each other.
template <double (*kTerm)(int), int kCount, int kFirst = 0, class V>
INLINE V series(V x) {
  if constexpr (kCount == 1) {
    constexpr Element<V> kOnly = kTerm(kFirst);
    return splat<V>(kOnly);
  } else {
    constexpr int kLow = greatest_power_of_two_below(kCount);
    return fma(series<kTerm, kCount - kLow, kFirst + kLow>(x), squared_to<kLow>(x),
               series<kTerm, kLow, kFirst>(x));
  }
}

// exp(x) = 2^n (1 + excess). Returns the excess.
template <class V>
INLINE V split_exp(V x, Bits<V>& n) {
  const V shifted = fma(x, constant<V>(1.4426950408889634), rounder<V>());
  const V minus_n = rounder<V>() - shifted;
  const V r = fma(minus_n, ln2_low<V>(), fma(minus_n, ln2_high<V>(), x));
  n = bits_as<Bits<V>>(shifted) - bits_as<Bits<V>>(rounder<V>());
  return fma(r * r, series<exp_term, by_precision<V>(5, 12)>(r), r);
}

template <class V>
INLINE V exp(V x) {
  Bits<V> n;
  const V excess = split_exp(within(x, constant<V>(-104, -746), constant<V>(89, 710)), n);
  const Bits<V> half = n >> 1;  // In two factors, to reach infinity and the subnormal numbers.
  const V first = power_of_two<V>(half);
  return fma(excess, first, first) * power_of_two<V>(n - half);
}

// For -80 <= x <= 80.
template <class V>
INLINE V moderate_expm1(V x) {
  Bits<V> n;
  const V excess = split_exp(x, n), scale = power_of_two<V>(n);
  return fma(scale, excess, scale - 1);
}

template <class V>
INLINE V expm1(V x) {
  const V limit = constant<V>(40);
  return where(abs(x) < limit, copysign(moderate_expm1(within(x, -limit, limit)), x), exp(x) - 1);
}

template <class V>
INLINE V tanh(V x) {
  const V e = moderate_expm1(2 * less_or_second(constant<V>(10, 20), abs(x)));
  return copysign(e / (e + 2), x);
}

template <class V>
INLINE V sigmoid(V x) {
  // The 2 is taken out of the power, so that the product overflows just where exp does.
  Bits<V> n;
  const V excess = split_exp(within(-x, constant<V>(-80), constant<V>(89, 710)), n);
  const V two = constant<V>(2);
  return 1 / fma(fma(two, excess, two), power_of_two<V>(n - 1), constant<V>(1));
}

template <class V>
INLINE V log(V x) {
  using I = Bits<V>;
  const V zero{}, infinity = constant<V>(__builtin_inf());
  const auto is_subnormal = x < constant<V>(0x1p-126, 0x1p-1022);
  const I bits = bits_as<I>(abs(where(is_subnormal, x * constant<V>(0x1p54), x)));
  const I exponent = (bits - bits_as<I>(constant<V>(0.7071067811865476))) >> kFractionBits<V>;
  const V m = bits_as<V>(bits - (exponent << kFractionBits<V>));  // From sqrt(1/2) to sqrt(2).
  const V n = bits_as<V>(exponent + bits_as<I>(rounder<V>())) -
              where(is_subnormal, rounder<V>() + 54, rounder<V>());
  const V s = (m - 1) / (m + 1), z = s * s;
  const V log_m = fma(s * z, series<log_term, by_precision<V>(4, 10)>(z), s + s);
  const V finite = fma(n, ln2_high<V>(), fma(n, ln2_low<V>(), log_m));
  const V otherwise = where(x == zero, -infinity, constant<V>(__builtin_nan("")));
  return where(x > zero, where(x < infinity, finite, x), otherwise);
}

template <class V>
INLINE V log1p(V x) {
  const V u = 1 + x;
  const V lost = (x - (u - 1)) / u;
  return copysign(log(u) + where(lost == lost, lost, V{}), x);
}

template <class V>
INLINE V atan(V x) {
  // The angle is turned back by a right angle, by half of one, or not at all.
  const V t = abs(x), one = constant<V>(1);
  const auto is_steep = t > constant<V>(2.414213562373095);
  const auto is_flat = t < constant<V>(0.41421356237309503);
  const V r = where(is_flat, t, where(is_steep, -one, t - 1) / where(is_steep, t, t + 1));
  const V turn = where(is_steep, constant<V>(1.5707963267948966), constant<V>(0.7853981633974483));
  const V z = r * r, ratio = series<atan_term, by_precision<V>(9, 20)>(z);
  return copysign(fma(r, ratio, where(is_flat, V{}, turn)), x);
}

template <class V>
INLINE V nearbyint(V x) {
  const V limit = constant<V>(0x1p23, 0x1p52);  // From here on, every number is an integer.
  return where(abs(x) < limit, copysign(abs(x) + limit - limit, x), x);
}
template <class V>
INLINE V floor(V x) {
  const V nearest = nearbyint(x);
  return where(nearest > x, nearest - 1, nearest);
}
template <class V>
INLINE V ceil(V x) {
  return -floor(-x);
}
template <class V>
INLINE V trunc(V x) {
  return copysign(floor(abs(x)), x);
}

// The C library's function, for each lane.
#define TENSORARRAY_FROM_LIBRARY(name, library_name)  \
  template <class V, class... Others>                 \
  INLINE V name(V x, Others... others) {              \
    const auto function = [](auto... lanes) {         \
      if constexpr (sizeof(Element<V>) == 4) {        \
        return __builtin_##library_name##f(lanes...); \
      } else {                                        \
        return __builtin_##library_name(lanes...);    \
      }                                               \
    };                                                \
    return by_lane(function, x, others...);           \
  }
TENSORARRAY_FROM_LIBRARY(acos, acos)
TENSORARRAY_FROM_LIBRARY(acosh, acosh)
TENSORARRAY_FROM_LIBRARY(asin, asin)
TENSORARRAY_FROM_LIBRARY(asinh, asinh)
TENSORARRAY_FROM_LIBRARY(atan2, atan2)
TENSORARRAY_FROM_LIBRARY(atanh, atanh)
TENSORARRAY_FROM_LIBRARY(cosh, cosh)
TENSORARRAY_FROM_LIBRARY(erfc, erfc)
TENSORARRAY_FROM_LIBRARY(exp2, exp2)
TENSORARRAY_FROM_LIBRARY(fmod, fmod)
TENSORARRAY_FROM_LIBRARY(hypot, hypot)
TENSORARRAY_FROM_LIBRARY(lgamma, lgamma)
TENSORARRAY_FROM_LIBRARY(log10, log10)
TENSORARRAY_FROM_LIBRARY(log2, log2)
TENSORARRAY_FROM_LIBRARY(pow, pow)
TENSORARRAY_FROM_LIBRARY(sinh, sinh)
TENSORARRAY_FROM_LIBRARY(tan, tan)
TENSORARRAY_FROM_LIBRARY(library_cos, cos)
TENSORARRAY_FROM_LIBRARY(library_erf, erf)
TENSORARRAY_FROM_LIBRARY(library_sin, sin)

template <class V>
INLINE V erf(V x) {
  if constexpr (sizeof(Element<V>) == 8) {
    return library_erf(x);
  } else {  // Taylor's series near zero, and Abramowitz and Stegun's 7.1.26 elsewhere.
    const V z = x * x, t = 1 / fma(constant<V>(0.3275911), abs(x), constant<V>(1));
    const V tail = t * series<erf_tail_term, 5>(t);
    const V far = copysign(1 - tail * exp(-less_or_second(constant<V>(30), z)), x);
    return where(abs(x) < 0.5f, x * series<erf_term, 6>(z), far);
  }
}

// sin(x + kQuarterTurns * pi / 2).
template <int kQuarterTurns, class V>
INLINE V turned_sine(V x) {
  const V shifted = fma(x, constant<V>(0.6366197723675814), rounder<V>());
  const V minus_n = rounder<V>() - shifted;
  // pi / 2 in three parts. Multiples of the first two are exact up to `largest`.
  const V largest = constant<V>(8192, 1e6);
  V r = fma(minus_n, constant<V>(1.5703125, 0x1.921fb544p0), x);
  r = fma(minus_n, constant<V>(4.83751297e-4, 0x1.0b4611a6p-34), r);
  r = fma(minus_n, constant<V>(7.54978995e-8, 0x1.3198a2e037073p-69), r);
  const V z = r * r;
  const V sine = where(x == 0, x, r) * series<sin_term, by_precision<V>(5, 9)>(z);
  const V cosine = series<cos_term, by_precision<V>(5, 9)>(z);
  const Bits<V> quadrant = bits_as<Bits<V>>(shifted) + kQuarterTurns;
  const V magnitude = where((quadrant & 1) != 0, cosine, sine);
  const V result = where((quadrant & 2) != 0, -magnitude, magnitude);
  const auto is_large = abs(x) > largest;
  if (combine_lanes(is_large, [](auto a, auto b) { return a | b; })) {
    return where(is_large, kQuarterTurns == 0 ? library_sin(x) : library_cos(x), result);
  }
  return result;
}

template <class V>
INLINE V sin(V x) {
  return turned_sine<0>(x);
}
template <class V>
INLINE V cos(V x) {
  return turned_sine<1>(x);
}

}  // namespace tensorarray::prelude
