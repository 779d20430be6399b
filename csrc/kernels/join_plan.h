#pragma once

// The tables that drive a join, and the arithmetic on them that CPU and CUDA share.

#include <cstdint>

namespace tensorarray {

constexpr int kMaxJoinDims = 8;
constexpr int64_t kJoinTileBytes = 16384;

struct Offsets {
  int64_t from;
  int64_t to;
};

// A strided copy, as runs of bytes that are consecutive on both sides. Innermost dimension first.
struct CopyLayout {
  int64_t run_bytes;
  int64_t dims;
  int64_t sizes[kMaxJoinDims];
  Offsets strides[kMaxJoinDims];

  constexpr Offsets locate(int64_t byte) const {
    int64_t run = byte / run_bytes;
    const int64_t within = byte - run * run_bytes;
    Offsets offsets{within, within};
    for (int64_t d = 0; d < dims; ++d) {
      const int64_t position = run % sizes[d];
      run /= sizes[d];
      offsets.from += position * strides[d].from;
      offsets.to += position * strides[d].to;
    }
    return offsets;
  }
};

// One tensor to copy. Its bytes, in the order of the result, are cut into tiles.
struct JoinPiece {
  const char* from;
  char* to;
  int64_t bytes;
  int64_t first_tile;
  int32_t layout;  // -1 if the piece is a single run.
  int32_t unit;    // The widest word, up to 16 bytes, that every run is aligned to.
};

struct JoinTile {
  const JoinPiece* piece;
  int64_t begin;
  int64_t end;
};

struct JoinPlan {
  const JoinPiece* pieces;
  const CopyLayout* layouts;
  int64_t piece_count;
  int64_t tile_count;
  int64_t tiles_per_piece;  // 0 if that differs between pieces.

  constexpr JoinTile tile(int64_t number) const {
    int64_t low = tiles_per_piece > 0 ? number / tiles_per_piece : 0;
    for (int64_t high = tiles_per_piece > 0 ? low : piece_count - 1; low < high;) {
      const int64_t middle = high - (high - low) / 2;
      if (pieces[middle].first_tile <= number) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const JoinPiece* piece = pieces + low;
    const int64_t begin = (number - piece->first_tile) * kJoinTileBytes;
    const int64_t end = begin + kJoinTileBytes;
    return {piece, begin, end < piece->bytes ? end : piece->bytes};
  }
};

}  // namespace tensorarray
