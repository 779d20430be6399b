#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tensorarray::cpu {

// Brings the next step's rows into the cache. The processor does not foresee short rows that are
// visited in descending order, and a burst of prefetches stalls it as much as the misses would. So
// they go a few pieces at a time, between kernels and between the tiles of a matmul.
class Prefetcher {
 public:
  // A row of `bytes` that moves by as many at each step. The processor keeps up with long ones.
  void add(const char* at_first_step, int64_t bytes) {
    const auto start = reinterpret_cast<uintptr_t>(at_first_step);
    const auto is_same = [&](const Piece& piece) { return piece.at_first_step == start; };
    if (bytes <= kLongestRow && std::none_of(pieces_.begin(), pieces_.end(), is_same)) {
      for (int64_t at = 0; at < bytes; at += kPieceBytes) {
        pieces_.push_back({start + at, bytes});
      }
    }
  }

  void look_at(int64_t step) {
    step_ = step;
    next_ = 0;
  }

  void fetch(int64_t pieces) {
    for (; pieces > 0 && next_ < pieces_.size(); --pieces, ++next_) {
      const uintptr_t start = pieces_[next_].at_first_step + step_ * pieces_[next_].step_bytes;
#pragma GCC unroll 8
      for (int at = 0; at < kPieceBytes; at += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + at));
      }
    }
  }

 private:
  static constexpr int kLineBytes = 64;
  static constexpr int kPieceBytes = 8 * kLineBytes;
  static constexpr int kLongestRow = 4096;

  struct Piece {
    uintptr_t at_first_step;  // Not a pointer, since it may be moved outside its buffer.
    int64_t step_bytes;
  };

  std::vector<Piece> pieces_;
  size_t next_ = 0;
  int64_t step_ = 0;
};

}  // namespace tensorarray::cpu
