#pragma once

// Algorithms that go along one contiguous row. They order NaN as ATen does, after all numbers.

namespace tensorarray::prelude {

// ATen keeps a running total in double precision.
template <class T>
INLINE auto widened(T x) {
  if constexpr (kIsSame<T, float>) {
    return static_cast<double>(x);
  } else if constexpr (kIsSame<T, Complex<float>>) {
    return with_precision_of<Complex<double>>(x);
  } else {
    return x;
  }
}

template <class T, class Function>
INLINE void running_total(T* totals, const T* row, int64_t length, Function combine) {
  auto total = widened(row[0]);
  totals[0] = row[0];
  for (int64_t n = 1; n < length; ++n) {
    total = combine(total, widened(row[n]));
    if constexpr (kIsSame<T, Complex<float>>) {
      totals[n] = with_precision_of<T>(total);
    } else {
      totals[n] = static_cast<T>(total);
    }
  }
}

template <class T>
static void running_sum(T* totals, const T* row, int64_t length) {
  running_total(totals, row, length, [](auto a, auto b) { return plus(a, b); });
}

template <class T>
static void running_product(T* totals, const T* row, int64_t length) {
  running_total(totals, row, length, [](auto a, auto b) { return times(a, b); });
}

template <bool kDescends, class T>
INLINE bool comes_before(T a, T b) {
  return kDescends ? a > b || (a != a && b == b) : a < b || (a == a && b != b);
}

// Shell's sort, which needs no memory. Equal elements keep their order.
template <bool kDescends, class T>
static void sort(T* values, int64_t* indices, const T* row, int64_t length) {
  for (int64_t n = 0; n < length; ++n) {
    values[n] = row[n];
    indices[n] = n;
  }
  for (int64_t gap = length / 8 + 1; gap > 0; gap = gap == 2 ? 1 : gap * 4 / 9) {
    for (int64_t n = gap; n < length; ++n) {
      const T value = values[n];
      int64_t at = n;
      const int64_t index = indices[n];
      for (; at >= gap &&
             (indices[at - gap] > index ? !comes_before<kDescends>(values[at - gap], value)
                                        : comes_before<kDescends>(value, values[at - gap]));
           at -= gap) {
        values[at] = values[at - gap];
        indices[at] = indices[at - gap];
      }
      values[at] = value;
      indices[at] = index;
    }
  }
}

template <bool kTakesRight, class T>
INLINE bool lies_above(T value, T edge) {
  return !(kTakesRight ? edge > value : edge >= value);
}

// No branch depends on the data, so the processor overlaps the kCount searches.
template <bool kTakesRight, int kCount, class T>
INLINE void search_together(int64_t* places, const T* edges, const T* values, int64_t length) {
  int64_t first[kCount] = {};
  for (int64_t left = length; left > 1; left -= left / 2) {
#pragma GCC unroll 8
    for (int n = 0; n < kCount; ++n) {
      first[n] += left / 2 * lies_above<kTakesRight>(values[n], edges[first[n] + left / 2 - 1]);
    }
  }
#pragma GCC unroll 8
  for (int n = 0; n < kCount; ++n) {
    places[n] = first[n] + lies_above<kTakesRight>(values[n], edges[first[n]]);
  }
}

template <bool kTakesRight, class T>
static void search(int64_t* places, const T* edges, const T* values, int64_t length,
                   int64_t count) {
  constexpr int kTogether = 8;
  // If the edges are out of order, or have a NaN, it matters which of them ATen looks at.
  bool is_in_order = count >= kTogether && length <= 16 * count;
  for (int64_t n = 1; n < length && is_in_order; ++n) {
    is_in_order = edges[n - 1] <= edges[n];
  }
  int64_t n = 0;
  for (; is_in_order && n + kTogether <= count; n += kTogether) {
    search_together<kTakesRight, kTogether>(places + n, edges, values + n, length);
  }
  for (; n < count; ++n) {
    int64_t first = 0;
    for (int64_t end = length; first < end;) {
      const int64_t middle = first + (end - first) / 2;
      const bool is_above = lies_above<kTakesRight>(values[n], edges[middle]);
      first = is_above ? middle + 1 : first;
      end = is_above ? end : middle;
    }
    places[n] = first;
  }
}

}  // namespace tensorarray::prelude
