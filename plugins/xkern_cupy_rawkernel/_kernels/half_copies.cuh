// What `pair_align.cu` and `pair_lift.cu` share. A thread copies pieces of a line.
#pragma once

#include "pair_problem.cuh"

constexpr int kCopyThreads = 256, kPiece = 8;
using Piece = Vector<u32, kPiece / 2>;

// The fields are described in `_half_points.py`.
struct Copy {
  i64 slot, offset, sizes[3], strides[3], pitch, blocks;
};

// With zeros beyond the line's end. If Whole, the piece is aligned and does not go beyond it.
template <bool Whole = false>
DEVICE Piece read_piece(const Window& window, const Copy& c, u32 matrix, u32 line, u32 piece) {
  const u16* const from =
      static_cast<const u16*>(window.arrays[c.slot]) + matrix * c.strides[0] + line * c.strides[1];
  if constexpr (Whole) return reinterpret_cast<const Piece*>(from)[piece];
  Piece found = {};
#pragma unroll
  for (int n = 0; n < kPiece; ++n) {
    const u32 k = piece * kPiece + n;
    found.at[n / 2] |= u32(k < c.sizes[2] ? from[k * c.strides[2]] : 0) << n % 2 * 16;
  }
  return found;
}
