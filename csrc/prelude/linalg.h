#pragma once

// Linear algebra on one small, contiguous matrix of kSize rows, with LAPACK's conventions: pivots
// count from 1, and `info` is the first step that failed, or 0.

namespace tensorarray::prelude {

template <class T>
INLINE void swap_rows(T* matrix, int columns, int first, int second) {
  for (int c = 0; c < columns; ++c) {
    const T kept = matrix[first * columns + c];
    matrix[first * columns + c] = matrix[second * columns + c];
    matrix[second * columns + c] = kept;
  }
}

// With partial pivoting.
template <int kSize, class T>
static void lu_factor(T* lu, int32_t* pivots, int32_t* info, const T* a) {
  for (int n = 0; n < kSize * kSize; ++n) {
    lu[n] = a[n];
  }
  *info = 0;
  for (int k = 0; k < kSize; ++k) {
    int best = k;
    for (int r = k + 1; r < kSize; ++r) {
      best = abs(lu[r * kSize + k]) > abs(lu[best * kSize + k]) ? r : best;
    }
    pivots[k] = best + 1;
    swap_rows(lu, kSize, k, best);
    const T pivot = lu[k * kSize + k];
    if (pivot == 0) {
      *info = *info ? *info : k + 1;
      continue;
    }
    for (int r = k + 1; r < kSize; ++r) {
      const T factor = lu[r * kSize + k] /= pivot;
      for (int c = k + 1; c < kSize; ++c) {
        lu[r * kSize + c] -= factor * lu[k * kSize + c];
      }
    }
  }
}

// Reads the lower triangle of `a`.
template <int kSize, class T>
static void cholesky(T* factor, int32_t* info, const T* a) {
  *info = 0;
  for (int c = 0; c < kSize; ++c) {
    for (int r = 0; r < kSize; ++r) {
      T rest = r < c ? 0 : a[r * kSize + c];
      if (r >= c && *info == 0) {
        for (int k = 0; k < c; ++k) {
          rest -= factor[r * kSize + k] * factor[c * kSize + k];
        }
        if (r > c) {
          rest /= factor[c * kSize + c];
        } else if (rest > 0) {
          rest = sqrt(rest);
        } else {
          *info = c + 1;
        }
      }
      factor[r * kSize + c] = rest;
    }
  }
}

// Solves for the kColumns columns of `b`, which may be `x`. The other triangle of `a` is not read,
// and kIsUpper is said of `a` after any transposition.
template <int kSize, int kColumns, bool kIsUpper, bool kIsUnit, bool kTransposes, class T>
static void solve_triangular(T* x, const T* a, const T* b) {
  for (int n = 0; n < kSize; ++n) {
    const int r = kIsUpper ? kSize - 1 - n : n;
    const T scale = kIsUnit ? 1 : 1 / a[r * kSize + r];  // One division for a row, as in BLAS.
    for (int c = 0; c < kColumns; ++c) {
      T rest = b[r * kColumns + c];
      for (int k = kIsUpper ? r + 1 : 0; k < (kIsUpper ? kSize : r); ++k) {
        rest -= a[kTransposes ? k * kSize + r : r * kSize + k] * x[k * kColumns + c];
      }
      x[r * kColumns + c] = rest * scale;
    }
  }
}

template <int kSize, int kColumns, bool kTransposes, class T>
static void lu_solve(T* x, const T* lu, const int32_t* pivots, const T* b) {
  for (int n = 0; n < kSize * kColumns; ++n) {
    x[n] = b[n];
  }
  for (int k = 0; k < kSize && !kTransposes; ++k) {
    swap_rows(x, kColumns, k, pivots[k] - 1);
  }
  solve_triangular<kSize, kColumns, false, !kTransposes, kTransposes>(x, lu, x);
  solve_triangular<kSize, kColumns, true, kTransposes, kTransposes>(x, lu, x);
  for (int k = kSize - 1; k >= 0 && kTransposes; --k) {
    swap_rows(x, kColumns, k, pivots[k] - 1);
  }
}

}  // namespace tensorarray::prelude
