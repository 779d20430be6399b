#pragma once

// `topk` and the unstable `sort` on the CPU. The order of equal elements is up to the standard
// library, so they ask that what ATen does. Only a kernel that needs this includes it, since that
// takes a while.

#include <algorithm>

namespace tensorarray::prelude {

template <int kLength, bool kTakesLargest, bool kSorts, bool kIsSort, class T>
static void select(T* values, int64_t* indices, const T* row, int64_t, int64_t count) {
  struct Entry {
    T value;
    int32_t index;
  } entries[kLength];
  for (int32_t n = 0; n < kLength; ++n) {
    entries[n] = {row[n], n};
  }
  const auto order = [](Entry a, Entry b) { return comes_before<kTakesLargest>(a.value, b.value); };
  if constexpr (kIsSort) {
    std::sort(entries, entries + kLength, order);
  } else if (count * 64 <= kLength) {
    std::partial_sort(entries, entries + count, entries + kLength, order);
  } else {
    std::nth_element(entries, entries + count - 1, entries + kLength, order);
    if (kSorts) {
      std::sort(entries, entries + count - 1, order);
    }
  }
  for (int64_t n = 0; n < count; ++n) {
    values[n] = entries[n].value;
    indices[n] = entries[n].index;
  }
}

}  // namespace tensorarray::prelude
