// Copies clouds of 16-bit values to scratch, in lines that boxes can be taken from. Memory bounds
// it.
#include "half_copies.cuh"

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
