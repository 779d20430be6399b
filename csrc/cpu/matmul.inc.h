// result = a @ b + addend, for operands in that order. The addend may be absent, or the result.

constexpr int kSums = kRegisters * 3 / 4;
constexpr int kUsualVectors = kRegisters / 16 + 1;
constexpr int kMostVectors = kUsualVectors + 1;  // So that the last panel is never a narrow one.
constexpr int kFastestColumns = kRegisters / 8 * kLanes;  // Six rows of them fill the sums.
constexpr int64_t kPanelDepth = 128;
// Rows that lie this far apart share few cache sets, which matters when many tiles reread them.
constexpr int64_t kFarStride = 128;
constexpr int64_t kDepthPerPrefetch = 16;  // A piece arrives in about that time.

// A few vectors' worth of the product's columns, over `depth` of the inner dimension. The last
// vector overlaps the one before. If it is the only one and too wide, `b` is padded.
struct Panel {
  Matrix result;
  Matrix a;
  Matrix b;
  Matrix addend;
  int64_t columns;
  int64_t depth;
  Prefetcher* prefetcher;

  int64_t start_of(int vector, int vectors) const {
    return vector == 0 || vector < vectors - 1 ? vector * kLanes : columns - kLanes;
  }
};

template <int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_tile(const Panel& panel, int64_t first_row) {
  Vector sums[kRows][kVectors] = {};
  const float* a = row_of<float>(panel.a, first_row);
  const float* b = row_of<float>(panel.b, 0);
  const int64_t a_row_stride = panel.a.row_stride;
#pragma GCC unroll 2
  for (int64_t k = panel.depth; k > 0; --k, a += panel.a.column_stride, b += panel.b.row_stride) {
#pragma GCC unroll kSums
    for (int row = 0; row < kRows; ++row) {
      const Vector factor = splat(a[row * a_row_stride]);
#pragma GCC unroll kMostVectors
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] += factor * load(b + panel.start_of(v, kVectors));
      }
    }
  }
  const bool is_whole = kVectors > 1 || panel.columns == kLanes;
  if (panel.addend.data) {  // All before any store, since it may be the result.
#pragma GCC unroll kSums
    for (int row = 0; row < kRows; ++row) {
      const float* addend = row_of<float>(panel.addend, first_row + row);
#pragma GCC unroll kMostVectors
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] += is_whole ? load(addend + panel.start_of(v, kVectors))
                                 : load_part(addend, 1, panel.columns);
      }
    }
  }
#pragma GCC unroll kSums
  for (int row = 0; row < kRows; ++row) {
    float* result = row_of<float>(panel.result, first_row + row);
#pragma GCC unroll kMostVectors
    for (int v = 0; v < kVectors; ++v) {
      is_whole ? store(result + panel.start_of(v, kVectors), sums[row][v])
               : store_part(result, sums[row][v], panel.columns);
    }
  }
}

template <int kVectors, int kRows = kSums / std::max(kVectors, kUsualVectors)>
[[gnu::always_inline]] inline void multiply_panel(const Panel& panel, int64_t row, int64_t rows) {
  // A tile of few rows takes as long as a middling one, so the last two share their rows.
  for (; rows - row == kRows || rows - row >= kRows + (kRows + 2) / 2; row += kRows) {
    if (panel.prefetcher) {
      panel.prefetcher->fetch(panel.depth / kDepthPerPrefetch);
    }
    multiply_tile<kRows, kVectors>(panel, row);
  }
  if constexpr (kRows > 1) {
    if (row < rows) {
      multiply_panel<kVectors, kRows - 1>(panel, row, rows);
    }
  }
}

// Copies the panel's part of `b` into consecutive, zero-padded rows.
template <int kVectors>
[[gnu::always_inline]] inline void pack(Panel& panel, float* packed) {
  const Matrix b = panel.b;
  const int64_t count = std::min<int64_t>(panel.columns, kLanes);
  for (int64_t k = 0; k < panel.depth; ++k) {
#pragma GCC unroll kMostVectors
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = panel.start_of(v, kVectors);
      const float* from = row_of<float>(b, k) + at * b.column_stride;
      store(packed + k * kVectors * kLanes + at, count == kLanes && b.column_stride == 1
                                                     ? load(from)
                                                     : load_part(from, b.column_stride, count));
    }
  }
  panel.b = {reinterpret_cast<char*>(packed), kVectors * kLanes, 1};
}

// `panel` is a copy, which the stores cannot alias, so it stays in registers.
template <int kVectors = kMostVectors>
[[gnu::always_inline]] inline void multiply(Panel panel, int64_t rows, float* packed) {
  if constexpr (kVectors > 1) {
    if (panel.columns <= (kVectors - 1) * kLanes) {
      return multiply<kVectors - 1>(panel, rows, packed);
    }
  }
  const bool rereads_from_afar = rows > 24 && panel.b.row_stride >= kFarStride;
  if (panel.b.column_stride != 1 || panel.columns < kLanes || rereads_from_afar) {
    pack<kVectors>(panel, packed);
  }
  multiply_panel<kVectors>(panel, 0, rows);
}

void matmul(const KernelArguments& call) {
  alignas(64) float packed[kPanelDepth * kMostVectors * kLanes];
  const auto& [result, a, b, addend] = call.operands;
  // Such a `b` is packed only if it is one vector wide, so twice as much of it fits.
  const int64_t depth = (b.column_stride == 1 && b.row_stride < kFarStride ? 2 : 1) * kPanelDepth;
  for (int64_t k = 0; k < call.inner; k += depth) {
    for (int64_t column = 0; column < call.columns;) {
      const int64_t left = call.columns - column;
      const Panel panel{result.shifted(0, column),
                        a.shifted(0, k),
                        b.shifted(k, column),
                        (k == 0 ? addend : result).shifted(0, column),
                        left <= kMostVectors * kLanes ? left : kUsualVectors * kLanes,
                        std::min(call.inner - k, depth),
                        call.prefetcher};
      multiply(panel, call.rows, packed);
      column += panel.columns;
    }
  }
}
