// Copies clouds of 16-bit values to scratch, in lines that boxes can be taken from. A thread copies
// one piece of a line. Memory bounds it.
#include "pair_problem.cuh"

constexpr int kCopyThreads = 256, kPiece = 8;
using Piece = Vector<u32, kPiece / 2>;

// The fields are described in `_half_points.py`.
struct Copy {
  i64 slot, offset, sizes[3], strides[3], pitch, blocks;
};

// With zeros beyond the line's end.
DEVICE Piece read_piece(const Window& window, const Copy& c, u32 matrix, u32 line, u32 piece) {
  const u16* const from =
      static_cast<const u16*>(window.arrays[c.slot]) + matrix * c.strides[0] + line * c.strides[1];
  Piece found = {};
#pragma unroll
  for (int n = 0; n < kPiece; ++n) {
    const u32 k = piece * kPiece + n;
    found.at[n / 2] |= u32(k < c.sizes[2] ? from[k * c.strides[2]] : 0) << n % 2 * 16;
  }
  return found;
}

__global__ void __launch_bounds__(kCopyThreads)
    pair_align(const __grid_constant__ Window window, const __grid_constant__ Problem,
               const __grid_constant__ Copy first, const __grid_constant__ Copy second) {
  await_earlier();
  admit_later();
  const bool is_first = blockIdx.x < first.blocks;
  const Copy& c = is_first ? first : second;
  const u32 own = (blockIdx.x - (is_first ? 0 : first.blocks)) * kCopyThreads + threadIdx.x;
  const u32 pieces = c.pitch / kPiece, lines = c.sizes[1], line = own / pieces;
  if (line >= c.sizes[0] * lines) return;
  in_scratch<Piece>(window, c.offset)[own] =
      read_piece(window, c, line / lines, line % lines, own % pieces);
}
