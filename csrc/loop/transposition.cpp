#include "loop/transposition.h"

#include <algorithm>
#include <cstring>

namespace tensorarray::loop {
namespace {

// A square of whole cache lines at a time, since rows that lie a power of two apart evict each
// other. `pitch` is the distance between the source's columns.
template <typename Word>
void transpose(Word* target, const Word* source, int64_t rows, int64_t columns, int64_t pitch) {
  constexpr int64_t kSide = 64 / sizeof(Word);
  for (int64_t left = 0; left < columns; left += kSide) {
    for (int64_t top = 0; top < rows; top += kSide) {
      const Word* from = source + left * pitch + top;
      Word* to = target + top * columns + left;
      if (top + kSide > rows || left + kSide > columns) {
        for (int64_t r = 0; r < std::min(kSide, rows - top); ++r) {
          for (int64_t c = 0; c < std::min(kSide, columns - left); ++c) {
            to[r * columns + c] = from[c * pitch + r];
          }
        }
        continue;
      }
      Word square[kSide][kSide];
      for (int64_t c = 0; c < kSide; ++c) {
        std::memcpy(square[c], from + c * pitch, sizeof(square[c]));
        if (left + 2 * kSide <= columns) {
          __builtin_prefetch(from + (c + kSide) * pitch, 0, 1);
        }
      }
      for (int64_t r = 0; r < kSide; ++r) {
#pragma GCC unroll 16
        for (int64_t c = 0; c < kSide; ++c) {
          to[r * columns + c] = square[c][r];
        }
      }
    }
  }
}

// How far apart the elements of a row are, if that is the same for all.
std::optional<int64_t> pitch_of(const at::Tensor& source) {
  int64_t pitch = 0, count = 1;
  for (int64_t dim = source.dim() - 1; dim > 0; --dim) {
    if (source.size(dim) != 1) {
      pitch = count == 1 ? source.stride(dim) : pitch;
      if (source.stride(dim) != pitch * count) {
        return std::nullopt;
      }
      count *= source.size(dim);
    }
  }
  return pitch;
}

}  // namespace

void copy_rows(const at::Tensor& target, const at::Tensor& source) {
  const bool is_plain = source.is_cpu() && !source.is_conj() && !source.is_neg() &&
                        !source._is_zerotensor() && source.numel() != 0;
  const auto pitch = is_plain && source.stride(0) == 1 ? pitch_of(source) : std::nullopt;
  const auto run = [&](auto word) {
    using Word = decltype(word);
    transpose(static_cast<Word*>(target.mutable_data_ptr()),
              static_cast<const Word*>(source.const_data_ptr()), source.size(0),
              source.numel() / source.size(0), *pitch);
  };
  if (pitch && source.element_size() == 4) {
    run(uint32_t{});
  } else if (pitch && source.element_size() == 8) {
    run(uint64_t{});
  } else {
    target.copy_(source);
  }
}

}  // namespace tensorarray::loop
