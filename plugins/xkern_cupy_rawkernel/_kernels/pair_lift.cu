// Copies float16 clouds as `pair_align.cu` does, and lifts each point out of the subnormal range.
//
// A point is multiplied by the greatest power of two, up to 2^15, that keeps it finite. Its factor
// is the inverse in bfloat16, and is negative if a subnormal value is left. Memory bounds it.
#include "half_copies.cuh"

// The fields are described in `_half_points.py`.
struct Lift {
  Copy copy;
  i64 factors, points, width;
};

// A point's least magnitude less one, and in the high half the complement of its greatest. The
// least of each half is then the range of two parts together.
struct Range {
  u32 halves;

  DEVICE void join(u32 other) { halves = least_unsigned_pair(halves, other); }
  DEVICE int shift() const { return max(min(30 - int(~halves >> 26), 15), 0); }
  DEVICE u32 multiplier() const { return (15 + shift()) << 10; }
  DEVICE u16 factor() const {
    return (127 - shift()) << 7 | ((halves & 0xffff) + 1 << shift() < 0x400) << 15;
  }
};

// Joins the ranges of all threads with the same points: those in a row of `width` threads, or if
// Across those in a column.
template <bool Across, int Count>
DEVICE void join_ranges(Range (&ranges)[Count], u32 width) {
  auto* const shared = dynamic_shared<Vector<u32, Count>>();
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    if ((step < width) == Across) continue;
#pragma unroll
    for (Range& range : ranges) range.join(__shfl_xor_sync(kAllLanes, range.halves, step));
  }
  if (!Across && width <= kWarp) return;
#pragma unroll
  for (int n = 0; n < Count; ++n) shared[threadIdx.x].at[n] = ranges[n].halves;
  __syncthreads();  // Every warp has written.
#pragma unroll
  for (u32 other = 0; other < kCopyThreads; other += kWarp) {
    if (!Across && (other ^ threadIdx.x) >= width) continue;
    const auto seen = shared[other + threadIdx.x % (Across ? width : 1)];
#pragma unroll
    for (int n = 0; n < Count; ++n) ranges[n].join(seen.at[n]);
  }
}

// A thread stays with one line, or if Across with one piece of all lines. That is its place.
template <bool Across, bool Whole>
DEVICE void lift_points(const Window& window, const Lift& lift, u32 block) {
  constexpr int kPoints = Across ? kPiece : 1;
  const Copy& c = lift.copy;
  const u32 width = lift.width, height = kCopyThreads / width,
            each = u32(c.blocks) / u32(c.sizes[0]);
  const u32 row = threadIdx.x / width, column = threadIdx.x % width, matrix = block / each;
  const u32 place = Across ? block % each * width + column : block % each * height + row;
  const u32 lines = c.sizes[1], pieces = (c.sizes[2] + kPiece - 1) / kPiece;
  const u32 first = Across ? row : column, step = Across ? height : width;
  const u32 end = Across ? (place < pieces) * lines : (place < lines) * pieces;
  auto read = [&](u32 n) {
    return read_piece<Whole>(window, c, matrix, Across ? n : place, Across ? place : n);
  };

  Piece least = {~0u, ~0u, ~0u, ~0u}, complements = least;
#pragma unroll(Whole ? 4 : 2)
  for (u32 n = first; n < end; n += step) {
    const Piece piece = read(n);
#pragma unroll
    for (int word = 0; word < kPiece / 2; ++word) {
      const u32 sizes = piece.at[word] & 0x7fff7fff, at = word % kPoints;
      least.at[at] = least_unsigned_pair(least.at[at], add_pairs(sizes, ~0u));
      complements.at[at] = least_unsigned_pair(complements.at[at], ~sizes);
    }
  }
  Range ranges[kPoints];
#pragma unroll
  for (int n = 0; n < (Across ? kPiece : 2); ++n) {
    const int low = n % 2 * 16;
    const u32 halves = least.at[n / 2] >> low & 0xffff | complements.at[n / 2] >> low << 16;
    n < kPoints ? void(ranges[n].halves = halves) : ranges[0].join(halves);
  }
  join_ranges<Across>(ranges, width);

  u16 factors[kPoints];
#pragma unroll
  for (int n = 0; n < kPoints; ++n) factors[n] = ranges[n].factor();
  if (first == 0 && place * kPoints < lift.points) {
    store_vector(in_scratch<u16>(window, lift.factors) + matrix * lift.points + place * kPoints,
                 factors);
  }
  const i64 pitch = c.pitch / kPiece;
  Piece* const to = in_scratch<Piece>(window, c.offset) + i64(matrix) * lines * pitch;
#pragma unroll 1
  for (u32 start = first; start < end; start += 4 * step) {
    Piece found[4];
#pragma unroll
    for (int n = 0; n < 4; ++n)
      found[n] = start + n * step < end ? read(start + n * step) : Piece{};
#pragma unroll
    for (int n = 0; n < 4; ++n) {
#pragma unroll
      for (int word = 0; word < kPiece / 2; ++word) {
        const Range low = ranges[2 * word % kPoints], high = ranges[(2 * word + 1) % kPoints];
        found[n].at[word] =
            multiply_halves(found[n].at[word], low.multiplier() | high.multiplier() << 16);
      }
      const u32 at = start + n * step;
      if (at < end) to[Across ? at * pitch + place : place * pitch + at] = found[n];
    }
  }
}

template <bool XAcross, bool XWhole, bool YAcross, bool YWhole>
__global__ void __launch_bounds__(kCopyThreads)
    pair_lift(const __grid_constant__ Window window, const __grid_constant__ Problem,
              const __grid_constant__ Lift x, const __grid_constant__ Lift y) {
  await_earlier();
  admit_later();
  if (blockIdx.x < x.copy.blocks) {
    lift_points<XAcross, XWhole>(window, x, blockIdx.x);
  } else {
    lift_points<YAcross, YWhole>(window, y, blockIdx.x - x.copy.blocks);
  }
}
