// result = a @ b + addend, for operands in that order. The addend may be absent, or the result.

constexpr int kTileRows = 6;  // With two vectors across, the sums fill 12 of the 16 registers.
constexpr int64_t kPanelColumns = 2 * kLanes;
constexpr int64_t kPanelDepth = 256;

// Up to kPanelColumns columns of the product, over `depth` of the inner dimension. All of `b` is
// readable in whole vectors.
struct Panel {
  Matrix result;
  Matrix a;
  Matrix b;
  Matrix addend;
  int64_t columns;
  int64_t depth;
};

template <int kRows, int kVectors, bool kIsFull>
[[gnu::always_inline]] inline void multiply_tile(const Panel& panel, int64_t first_row) {
  Vector sums[kRows][kVectors] = {};
  const float* a = row_of<float>(panel.a, first_row);
  const float* b = row_of<float>(panel.b, 0);
  const int64_t a_row_stride = panel.a.row_stride;
#pragma GCC unroll 2
  for (int64_t k = panel.depth; k > 0; --k, a += panel.a.column_stride, b += panel.b.row_stride) {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vector factor = splat(a[row * a_row_stride]);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] += factor * load(b + v * kLanes);
      }
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      const int64_t count = kIsFull ? kLanes : panel.columns - v * kLanes;
      float* result = row_of<float>(panel.result, first_row + row) + v * kLanes;
      Vector sum = sums[row][v];
      if (panel.addend.data) {
        const float* addend = row_of<float>(panel.addend, first_row + row) + v * kLanes;
        sum += count >= kLanes ? load(addend) : load_part(addend, 1, count);
      }
      count >= kLanes ? store(result, sum) : store_part(result, sum, count);
    }
  }
}

// `panel` is a copy, which the stores cannot alias, so it stays in registers.
template <int kVectors, bool kIsFull, int kRows = kTileRows>
void multiply_panel(const Panel panel, int64_t row, int64_t rows) {
  for (; row + kRows <= rows; row += kRows) {
    multiply_tile<kRows, kVectors, kIsFull>(panel, row);
  }
  if constexpr (kRows > 1) {
    if (row < rows) {
      multiply_panel<kVectors, kIsFull, kRows - 1>(panel, row, rows);
    }
  }
}

inline Matrix shifted(Matrix matrix, int64_t rows, int64_t columns) {
  if (matrix.data) {
    matrix.data += (rows * matrix.row_stride + columns * matrix.column_stride) * sizeof(float);
  }
  return matrix;
}

// Copies the panel's part of `b` into consecutive, zero-padded rows.
inline void pack(Panel& panel, float* packed) {
  for (int64_t k = 0; k < panel.depth; ++k) {
    for (int64_t at = 0; at < panel.columns; at += kLanes) {
      const float* from = row_of<float>(panel.b, k) + at * panel.b.column_stride;
      const int64_t count = std::min<int64_t>(panel.columns - at, kLanes);
      store(packed + k * kPanelColumns + at, count == kLanes && panel.b.column_stride == 1
                                                 ? load(from)
                                                 : load_part(from, panel.b.column_stride, count));
    }
  }
  panel.b = {reinterpret_cast<char*>(packed), kPanelColumns, 1};
}

void matmul(const KernelArguments& call) {
  alignas(64) float packed[kPanelDepth * kPanelColumns];
  const auto& [result, a, b, addend] = call.operands;
  // Rows that lie far apart share few cache sets, which matters when many tiles reread them.
  const bool rereads_from_afar = call.rows > 4 * kTileRows && b.row_stride >= 128;
  for (int64_t k = 0; k < call.inner; k += kPanelDepth) {
    for (int64_t column = 0; column < call.columns; column += kPanelColumns) {
      Panel panel{shifted(result, 0, column),
                  shifted(a, 0, k),
                  shifted(b, k, column),
                  shifted(k == 0 ? addend : result, 0, column),
                  std::min(call.columns - column, kPanelColumns),
                  std::min(call.inner - k, kPanelDepth)};
      if (b.column_stride != 1 || panel.columns % kLanes != 0 || rereads_from_afar) {
        pack(panel, packed);
      }
      const auto multiply = panel.columns == kPanelColumns ? multiply_panel<2, true>
                            : panel.columns > kLanes       ? multiply_panel<2, false>
                                                           : multiply_panel<1, false>;
      multiply(panel, 0, call.rows);
    }
  }
}
