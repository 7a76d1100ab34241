// A matrix of a dot form, as in `pair_dots`, whose blocks all have about as much to do.
//
// Blocks share the chunks of the features of some tiles. The one that has a tile's last chunk adds
// the parts that the others have left in scratch, in a fixed order. It waits only for blocks with
// lower numbers, which started before it.
#include "pair_in_place.cuh"
#include "pair_profiles.cuh"

// The fields are described in `_pair_shares.py`.
struct Shares {
  i64 chunks, whole, rest, helpers, head, span, head_parts, slices, length;
};

// Some chunks of a tile, and which of the tile's parts they are.
struct Piece {
  u32 tile, begin, end, part;
  bool is_last;

  // A helper goes backwards, so that it leaves a part long before the next one asks for it.
  DEVICE Piece(const Shares& s, u32 step) : tile(blockIdx.x), begin(0), end(s.chunks), part(0) {
    is_last = true;
    if (blockIdx.x < s.whole) return;
    const u32 own = blockIdx.x - s.whole, rest = s.rest, head = s.head, span = s.span;
    if (own < s.helpers) {
      const u32 from = own * span, to = min(from + span, rest * head), n = (to - 1) / head - step;
      tile = s.whole + n, is_last = n * head <= from;
      begin = is_last ? from - n * head : 0, end = min(to - n * head, head), part = begin > 0;
    } else {
      const u32 n = own - s.helpers, slice = n / rest;
      tile = s.whole + n % rest, part = s.head_parts + slice, begin = head + slice * s.length;
      if (slice + 1 < s.slices) end = begin + s.length;
    }
  }

  // Whether the tile has that part, which is one of those before this piece.
  DEVICE bool follows(const Shares& s, u32 other) const {
    const u32 first = (tile - s.whole) * s.head, span = s.span;
    return other != 1 || s.head_parts < 2 || first % span + s.head > span;
  }
};

// A warp's sums of one part in scratch, and the word that tells when they are there.
//
// Scratch is not cleared. The word holds a random token from the writing to the reading, and
// anything else at other times.
template <class Tile>
struct Part {
  static constexpr int kPairs = 2 * Tile::kDown * Tile::kAcross, kWords = 2 * kPairs * kWarp + 16;
  double* const words;

  DEVICE Part(const Window& w, const Shares& s, u32 tile, u32 part)
      : words(in_scratch<double>(w, 0) +
              ((part * s.rest + tile - s.whole) * Tile::kThreads + threadIdx.x) / kWarp * kWords) {}

  DEVICE void leave(Tile& tile, u64 token) const {
    tile.each_pair([&](int r, int n, double* pair) {
      const double two[2] = {pair[0], pair[1]};
      store_vector(place(r, n), two);
    });
    __syncwarp();
    if (threadIdx.x % kWarp == 0) post_word(flag(), token);
  }

  DEVICE void add_to(Tile& tile, u64 token) const {
    await_word(flag(), token);
    __syncwarp();
    if (threadIdx.x % kWarp == 0) *flag() = 0;
    tile.each_pair([&](int r, int n, double* pair) {
      double two[2];
      load_vector(two, place(r, n));
      pair[0] += two[0], pair[1] += two[1];
    });
  }

 private:
  DEVICE u64* flag() const { return reinterpret_cast<u64*>(words + 2 * kPairs * kWarp); }
  DEVICE double* place(int r, int n) const {
    return words + 2 * ((r * Tile::kAcross + n) * kWarp + threadIdx.x % kWarp);
  }
};

template <class P, class Tile, class Out, int Blocks>
__global__ void __launch_bounds__(Tile::kThreads, Blocks)
    pair_shares(const __grid_constant__ Window window, const __grid_constant__ Problem problem,
                const __grid_constant__ Shares shares, u64 token) {
  await_earlier();
#pragma unroll 1
  for (u32 step = 0;; ++step) {
    const Piece piece(shares, step);
    const Task task(window, problem, Tile::kRows, piece.tile);
    Tile tile = tile_of<Tile>(task, i64(piece.begin) * Tile::kDepth,
                              i64(piece.end - piece.begin) * Tile::kDepth);
    tile.multiply_ahead(typename Tile::Plain{});
    if (piece.end < shares.chunks) {
      Part<Tile>(window, shares, piece.tile, piece.part).leave(tile, token);
    } else {
#pragma unroll 1
      for (u32 part = 0; part < piece.part; ++part) {
        if (!piece.follows(shares, part)) continue;
        Part<Tile>(window, shares, piece.tile, part).add_to(tile, token);
      }
      const P profile(task, false);
      auto value = [&](double sum) { return profile.value(typename P::T(sum), 0); };
      write_matrix<Out, P::kIsPolynomial>(tile, task, task[kResult], value, false);
    }
    if (piece.is_last) return;
    __syncthreads();  // The stages are free.
  }
}
