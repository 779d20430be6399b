// Elementwise functions. Each keeps its relative accuracy near zero, and passes NaN on.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
// ln 2 in two parts. The first has few bits, so that its multiples are exact.
constexpr float kLn2High = 0.693359375f;
constexpr float kLn2Low = -2.12194440e-4f;
constexpr float kRounder = 12582912;  // 1.5 * 2^23: adding it leaves an integer in the low bits.

inline Vector abs(Vector x) {
  return Vector(Bits(x) & INT32_MAX);
}
inline Vector with_sign_of(Vector magnitude, Vector x) {
  return Vector(Bits(magnitude) | (Bits(x) & INT32_MIN));
}
inline Vector truth(Bits condition) {
  return condition ? splat(1) : Vector{};
}
inline Vector add(Vector a, Vector b) {
  return a + b;
}
inline bool any(Bits condition) {
  return combine_lanes<add>(truth(condition)) != 0;
}
inline Vector power_of_two(Bits n) {
  return Vector((n + 127) << 23);
}

// exp(x) = 2^n (1 + excess).
struct Exponential {
  Bits n;
  Vector excess;
};

inline Exponential split_exp(Vector x) {
  const Vector shifted = x * 1.44269504f + kRounder;
  const Vector n = shifted - kRounder;
  const Vector r = x - n * kLn2High - n * kLn2Low;
  const Vector r2 = r * r;
  const Vector series =
      (0.5f + r * (1.f / 6)) + r2 * ((1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720));
  return {Bits(shifted) - Bits(splat(kRounder)), r + r2 * series};
}

inline Vector exp(Vector x) {
  const Exponential e = split_exp(at_least(at_most(x, 89), -104));
  const Bits half = e.n >> 1;  // In two factors, to reach infinity and the subnormal numbers.
  return (1 + e.excess) * power_of_two(half) * power_of_two(e.n - half);
}

// For -80 <= x <= 80.
inline Vector moderate_expm1(Vector x) {
  const Exponential e = split_exp(x);
  const Vector scale = power_of_two(e.n);
  return scale * e.excess + (scale - 1);
}

inline Vector expm1(Vector x) {
  return abs(x) < 20 ? moderate_expm1(at_least(at_most(x, 20), -20)) : exp(x) - 1;
}

inline Vector tanh(Vector x) {
  const Vector e = moderate_expm1(2 * at_most(abs(x), 10));
  return with_sign_of(e / (e + 2), x);
}

inline Vector sigmoid(Vector x) {
  // The 2 is taken out of the power, so that the product overflows just where exp does.
  const Exponential e = split_exp(at_least(at_most(-x, 89), -80));
  return 1 / (1 + (2 + 2 * e.excess) * power_of_two(e.n - 1));
}

inline Vector log(Vector x) {
  constexpr int32_t kRootHalfBits = 0x3f3504f3;
  const Bits is_subnormal = x < std::numeric_limits<float>::min();
  const Bits bits = Bits(is_subnormal ? abs(x) * 8388608.f : abs(x));
  const Bits exponent = (bits - kRootHalfBits) >> 23;
  const Vector m = Vector(bits - exponent * (1 << 23));  // From sqrt(1/2) to sqrt(2).
  const Vector n = __builtin_convertvector(exponent - (is_subnormal & 23), Vector);
  const Vector s = (m - 1) / (m + 1);
  const Vector z = s * s;
  const Vector log_m = s * (2 + z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9)))));
  const Vector finite = n * kLn2High + (log_m + n * kLn2Low);
  return x > 0 ? (x < kInfinity ? finite : x) : (x == 0 ? splat(-kInfinity) : splat(kNan));
}

inline Vector log1p(Vector x) {
  const Vector u = 1 + x;
  return log(u) + (((u > 0) & (u < kInfinity)) ? (x - (u - 1)) / u : Vector{});
}

// Taylor's series near zero, and Abramowitz and Stegun's 7.1.26 elsewhere.
inline Vector erf(Vector x) {
  const Vector z = x * x;
  const Vector near =
      x * 1.12837917f *
      (1 + z * (-1.f / 3 + z * (1.f / 10 + z * (-1.f / 42 + z * (1.f / 216 - z * (1.f / 1320))))));
  const Vector t = 1 / (1 + 0.3275911f * abs(x));
  const Vector tail =
      t * (0.254829592f +
           t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return abs(x) < 0.5f ? near : with_sign_of(1 - tail * exp(-at_most(z, 30)), x);
}

// sin(x + kQuarterTurns * pi / 2).
template <int kQuarterTurns>
inline Vector turned_sine(Vector x) {
  const Vector shifted = x * 0.636619772f + kRounder;
  const Vector n = shifted - kRounder;
  // pi / 2 in three parts. Multiples of the first two are exact up to kLargest.
  constexpr float kLargest = 8192;
  const Vector r = x - n * 1.5703125f - n * 4.83751297e-4f - n * 7.54978995e-8f;
  const Vector z = r * r;
  const Vector sine =
      r * (1 + z * (-1.f / 6 + z * (1.f / 120 + z * (-1.f / 5040 + z * (1.f / 362880)))));
  const Vector cosine = 1 + z * (-0.5f + z * (1.f / 24 + z * (-1.f / 720 + z * (1.f / 40320))));
  const Bits quadrant = Bits(shifted) + kQuarterTurns;
  const Vector magnitude = (quadrant & 1) != 0 ? cosine : sine;
  Vector result = (quadrant & 2) != 0 ? -magnitude : magnitude;
  if (const Bits is_large = abs(x) > kLargest; any(is_large)) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (is_large[lane]) {
        result[lane] = kQuarterTurns == 0 ? std::sin(x[lane]) : std::cos(x[lane]);
      }
    }
  }
  return result;
}

inline Vector sin(Vector x) {
  return turned_sine<0>(x);
}
inline Vector cos(Vector x) {
  return turned_sine<1>(x);
}
inline Vector identity(Vector x) {
  return x;
}
inline Vector neg(Vector x) {
  return -x;
}
inline Vector sign(Vector x) {
  return truth(x > 0) - truth(x < 0);
}
inline Vector rsqrt(Vector x) {
  return 1 / sqrt(x);
}
inline Vector sub(Vector a, Vector b) {
  return a - b;
}
inline Vector mul(Vector a, Vector b) {
  return a * b;
}
inline Vector div(Vector a, Vector b) {
  return a / b;
}
inline Vector maximum(Vector a, Vector b) {
  return ((a > b) | (a != a)) ? a : b;
}
inline Vector minimum(Vector a, Vector b) {
  return ((a < b) | (a != a)) ? a : b;
}
inline Vector lt(Vector a, Vector b) {
  return truth(a < b);
}
inline Vector le(Vector a, Vector b) {
  return truth(a <= b);
}
inline Vector eq(Vector a, Vector b) {
  return truth(a == b);
}
inline Vector ne(Vector a, Vector b) {
  return truth(a != b);
}
inline Vector where(Vector condition, Vector a, Vector b) {
  return condition != 0 ? a : b;
}
inline Vector tanh_backward(Vector gradient, Vector y) {
  return gradient * (1 - y * y);
}
inline Vector sigmoid_backward(Vector gradient, Vector y) {
  return gradient * (1 - y) * y;
}
inline Vector threshold_backward(Vector gradient, Vector x, Vector threshold) {
  return x <= threshold ? Vector{} : gradient;
}
