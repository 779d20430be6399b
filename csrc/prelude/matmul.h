#pragma once

// The CPU's matmul, for products that are too small to repay a call of ATen's.

namespace tensorarray::prelude {

// result = a @ b + addend, for a few vectors' worth of columns. Only `a` has a column stride. The
// addend may be null, or the result.
template <class T>
struct Product {
  T* result;
  const T* a;
  const T* b;
  const T* addend;
  int64_t result_stride, a_stride, a_column_stride, b_stride, addend_stride;
  int64_t rows, depth, columns;
};

// A row of a tile. Its last vector has kLast lanes, or if that is 0 as many as `last` says.
template <class V, int kVectors, int kLast>
struct TileRow {
  static constexpr int kWhole = kLast == kLanes<V> ? kVectors : kVectors - 1;

  V vectors[kVectors];

  INLINE TileRow read(const Element<V>* from, int last) {
    TileRow row;
#pragma GCC unroll 8
    for (int v = 0; v < kWhole; ++v) {
      row.vectors[v] = read_lanes<V, 1>(from + v * kLanes<V>);
    }
    if constexpr (kWhole < kVectors) {
      row.vectors[kWhole] = read_lanes<V, 1>(from + kWhole * kLanes<V>, kLast ? kLast : last);
    }
    return row;
  }

  [[gnu::always_inline]] void write(Element<V>* to, int last) const {
#pragma GCC unroll 8
    for (int v = 0; v < kWhole; ++v) {
      write_lanes<1>(to + v * kLanes<V>, vectors[v]);
    }
    if constexpr (kWhole < kVectors) {
      write_lanes<1>(to + kWhole * kLanes<V>, vectors[kWhole], kLast ? kLast : last);
    }
  }
};

// One column of `a` times one row of `b`. It moves on to the next of each.
template <class V, int kRows, int kVectors, int kLast, class T>
INLINE void add_term(TileRow<V, kVectors, kLast> (&sums)[kRows], const T* (&a)[kRows], int64_t& at,
                     const T*& b, const Product<T>& p) {
  const auto factors = TileRow<V, kVectors, kLast>::read(b, p.columns);
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    const V factor = splat<V>(a[r][at]);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      sums[r].vectors[v] = fma(factor, factors.vectors[v], sums[r].vectors[v]);
    }
  }
  at += p.a_column_stride;
  b += p.b_stride;
}

// Keeps kRows by kVectors sums in registers. The last tile repeats a row where it has too few, so
// that one function serves any number of rows.
template <class V, int kRows, int kVectors, int kLast>
[[gnu::noinline]] static void multiply_tiles(const Product<Element<V>>& given) {
  using T = Element<V>;
  using Row = TileRow<V, kVectors, kLast>;
  const Product<T> p = given;  // The stores cannot alias a copy.
  for (int64_t first = 0; first < p.rows; first += kRows) {
    Row sums[kRows] = {};
    const T* a[kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      a[r] = p.a + (first + r < p.rows ? first + r : first) * p.a_stride;
    }
    const T* b = p.b;
    int64_t left = p.depth, at = 0;
    // A few sums would each wait for their own last term, so two sets of them take turns.
    if constexpr (kRows * kVectors <= 4) {
      Row others[kRows] = {};
      for (; left > 1; left -= 2) {
        add_term(sums, a, at, b, p);
        add_term(others, a, at, b, p);
      }
      if (left > 0) {
        add_term(sums, a, at, b, p);
      }
#pragma GCC unroll 8
      for (int n = 0; n < kRows * kVectors; ++n) {
        sums[n / kVectors].vectors[n % kVectors] += others[n / kVectors].vectors[n % kVectors];
      }
    } else {
      do {
        add_term(sums, a, at, b, p);
      } while (--left > 0);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      if (r > 0 && first + r >= p.rows) {
        break;
      }
      if (p.addend) {
        const Row addend = Row::read(p.addend + (first + r) * p.addend_stride, p.columns);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          sums[r].vectors[v] += addend.vectors[v];
        }
      }
      sums[r].write(p.result + (first + r) * p.result_stride, p.columns);
    }
  }
}

// How far each operand moves from one matrix of a batch to the next.
struct Batch {
  int64_t result, a, b, addend;
};

// One part is a band of rows, for one block of columns, in one matrix of the batch.
template <class T>
struct Matmul {
  static constexpr int64_t kBandRows = 48;

  void (*multiply)(const Product<T>&);
  Product<T> whole;
  Batch batch;
  int64_t block_columns;

  int64_t blocks() const { return (whole.columns + block_columns - 1) / block_columns; }
  int64_t bands() const { return (whole.rows + kBandRows - 1) / kBandRows; }

  [[gnu::noinline]] void operator()(int64_t begin, int64_t end) const {
    // So much of `b` stays in the first cache. Partial sums also keep the rounding error small.
    constexpr int64_t kDepth = 128;
    const uint32_t blocks = this->blocks(), per_matrix = bands() * blocks;
    for (uint32_t part = begin; part < end; ++part) {
      const int64_t matrix = part / per_matrix;
      const int64_t row = part % per_matrix / blocks * kBandRows;
      const int64_t column = part % blocks * block_columns;
      Product<T> p = whole;
      p.rows = whole.rows - row < kBandRows ? whole.rows - row : kBandRows;
      p.columns = whole.columns - column < block_columns ? whole.columns - column : block_columns;
      p.result += matrix * batch.result + row * p.result_stride + column;
      if (p.addend) {
        p.addend += matrix * batch.addend + row * p.addend_stride + column;
      }
      for (int64_t k = 0; k < whole.depth; k += p.depth) {
        p.depth = whole.depth - k < 2 * kDepth ? whole.depth - k : kDepth;
        p.a = whole.a + matrix * batch.a + row * p.a_stride + k * p.a_column_stride;
        p.b = whole.b + matrix * batch.b + k * p.b_stride + column;
        multiply(p);
        p.addend = p.result;
        p.addend_stride = p.result_stride;
      }
    }
  }
};

}  // namespace tensorarray::prelude
