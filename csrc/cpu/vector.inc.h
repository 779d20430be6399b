// A vector of kLanes floats, and how it is loaded and stored. Each instruction set adds `sqrt`,
// `at_most` and `at_least`, which pass NaN on, and a `load` and a `store` for bools, which are 0 or
// 1 in a vector. It may overload `load_part` and `store_part`.

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Bits = int32_t __attribute__((vector_size(4 * kLanes)));

inline Vector splat(float x) {
  return x - Vector{};  // Not +, which would lose the sign of -0.
}

inline Vector load(const float* from) {
  Vector x;
  std::memcpy(&x, from, sizeof(x));
  return x;
}

inline void store(float* to, Vector x) {
  std::memcpy(to, &x, sizeof(x));
}

// The first `count` lanes. The others hold any number.
template <typename T>
inline Vector load_part(const T* from, int64_t stride, int64_t count) {
  Vector x{};
  for (int64_t lane = 0; lane < count; ++lane) {
    x[lane] = from[lane * stride];
  }
  return x;
}

template <typename T>
inline void store_part(T* to, Vector x, int64_t count) {
  for (int64_t lane = 0; lane < count; ++lane) {
    to[lane] = x[lane];
  }
}

template <int kDistance, int... kLane>
inline Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...>) {
  return Vector{x[kLane ^ kDistance]...};
}

template <auto kCombine, int kDistance = kLanes / 2>
inline float combine_lanes(Vector x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const Vector other = swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes>());
    return combine_lanes<kCombine, kDistance / 2>(kCombine(x, other));
  }
}

template <int... kLane>
inline Bits lane_numbers(std::integer_sequence<int, kLane...>) {
  return Bits{kLane...};
}

inline Bits first_lanes(int count) {
  return lane_numbers(std::make_integer_sequence<int, kLanes>()) < count;
}

template <typename T>
inline T* row_of(const Matrix& matrix, int64_t row) {
  return reinterpret_cast<T*>(matrix.data) + row * matrix.row_stride;
}
