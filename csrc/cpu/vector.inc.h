// A vector of kLanes floats, and how it is loaded and stored. A bool is loaded as 0 or 1.

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Bits = int32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

inline Vector splat(float x) {
  return x - Vector{};  // Not +, which would lose the sign of -0.
}

inline Vector load(const float* from) {
  Vector x;
  std::memcpy(&x, from, sizeof(x));
  return x;
}

inline Vector load(const bool* from) {
  Bytes x;
  std::memcpy(&x, from, sizeof(x));
  return __builtin_convertvector(__builtin_convertvector(x, Bits), Vector);
}

inline void store(float* to, Vector x) {
  std::memcpy(to, &x, sizeof(x));
}

inline void store(bool* to, Vector x) {
  const Bytes bytes = __builtin_convertvector(-(x != 0), Bytes);
  std::memcpy(to, &bytes, sizeof(bytes));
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
