// A vector of kLanes floats, and how it is loaded and stored. Each instruction set adds `sqrt`,
// `at_most` and `at_least`, which pass NaN on, and a `load` and a `store` for bools, which are 0 or
// 1 in a vector.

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

// The first `count` lanes. The others are zero.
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

template <typename T>
inline T* row_of(const Matrix& matrix, int64_t row) {
  return reinterpret_cast<T*>(matrix.data) + row * matrix.row_stride;
}
