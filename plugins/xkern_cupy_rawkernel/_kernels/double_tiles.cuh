// A block's tile of A Bᵀ on the float64 tensor cores, from operands that are read where they lie.
//
// An operand is float32 or float64, and has a line for each row or column of the tile. Chunks of
// the depth pass through stages of shared memory, in the order in which the operand has them.
#pragma once

#include "common.cuh"

// Where a block's lines of an operand start, how many there are, and its strides in elements.
struct Lines {
  const void* first;
  i64 count, across, along;
};

// An operand of type E, whose neighbouring addresses run along the depth or else across the lines.
// If Packed, those runs are aligned to 16 bytes and have whole multiples of that.
template <class E, bool AlongDepth, bool Packed>
struct Reading {
  using T = E;
  static constexpr bool kAlongDepth = AlongDepth;
  static constexpr int kRun = Packed ? 16 / sizeof(T) : 1;
};

// One chunk of an operand in shared memory. Its padding avoids bank conflicts in `read`.
template <class How, int Count, int Depth>
struct Slab {
  using T = typename How::T;
  static constexpr int kInner = How::kAlongDepth ? Depth : Count;
  static constexpr int kOuter = How::kAlongDepth ? Count : Depth;
  static constexpr int kPitch = How::kAlongDepth ? Depth + 4 : Count + 32 / sizeof(T);

  alignas(16) T at[kOuter * kPitch];

  // Starts to copy the chunk from `start` on, with zeros beyond `depth` and the last line.
  template <int Threads>
  DEVICE void fetch(const Lines& from, i64 start, i64 depth) {
    constexpr int kRuns = kInner / How::kRun, kAbreast = kRuns < Threads ? kRuns : Threads;
    constexpr int kDown = Threads / kAbreast;
    const int lines = min(from.count, i64(Count)), left = min(depth - start, i64(Depth));
    const int inners = How::kAlongDepth ? left : lines, outers = How::kAlongDepth ? lines : left;
    const i64 near = How::kRun > 1 ? 1 : How::kAlongDepth ? from.along : from.across;
    const i64 far = How::kAlongDepth ? from.across : from.along;
    const int outer = threadIdx.x / kAbreast;
    if (kDown > kOuter && outer >= kOuter) return;
#pragma unroll
    for (int part = 0; part < kRuns; part += kAbreast) {
      const int inner = (part + threadIdx.x % kAbreast) * How::kRun;
      const int valid = inner < inners ? outers - outer : 0;
      const T* source = static_cast<const T*>(from.first) + outer * far + inner * near +
                        start * (How::kAlongDepth ? near : far);
#pragma unroll
      for (int n = 0; n < kOuter; n += kDown, source += kDown * far) {
        copy_async<How::kRun * sizeof(T)>(at + (outer + n) * kPitch + inner, source, n < valid);
      }
    }
  }

  // This lane's value, in the eight lines from `line` on and the four places from `k` on.
  DEVICE T read(int line, int k) const {
    line += threadIdx.x % kWarp / 4, k += threadIdx.x % 4;
    return at[How::kAlongDepth ? line * kPitch + k : k * kPitch + line];
  }
};

// A block has Rows by Columns sums, and each warp WarpRows by WarpColumns of them.
template <class A, class B, int Rows, int Columns, int WarpRows, int WarpColumns, int Depth,
          int Stages>
struct DoubleTile {
  using Left = typename A::T;
  using Right = typename B::T;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kThreads = Rows / WarpRows * (Columns / WarpColumns) * kWarp;
  static constexpr int kDown = WarpRows / 16, kAcross = WarpColumns / 8;

  struct Stage {
    Slab<A, Rows, Depth> left;
    Slab<B, Columns, Depth> right;
  };

  double sums[kDown][kAcross][4];

  // `entry` turns a value of A, or a zero from beyond its edges, into the factor.
  template <class Entry>
  DEVICE void multiply(const Lines& a, const Lines& b, i64 depth, Entry entry) {
    Stage* const stages = dynamic_shared<Stage>();
    // It has no branch, so that its instructions fill the gaps between products.
    auto fetch = [&](int slot, i64 start) {
      stages[slot].left.template fetch<kThreads>(a, start, depth);
      stages[slot].right.template fetch<kThreads>(b, start, depth);
      copy_commit();
    };
#pragma unroll 1
    for (int slot = 0; slot < Stages - 1; ++slot) fetch(slot, slot * Depth);
#pragma unroll
    for (int n = 0; n < kDown * kAcross * 4; ++n) sums[n / 4 / kAcross][n / 4 % kAcross][n % 4] = 0;

    int slot = 0;
#pragma unroll 1
    for (i64 start = 0; start < depth; start += Depth) {
      copy_wait<Stages - 2>();
      __syncthreads();  // This stage is whole, and everyone has left the last.
#pragma unroll
      for (int k = 0; k < Depth; k += 8) add(stages[slot], k, entry);
      fetch((slot ? slot : Stages) - 1, start + (Stages - 1) * Depth);
      slot = slot + 1 < Stages ? slot + 1 : 0;
    }
    copy_wait<0>();
  }

  // Calls f(row, column, sum) for this thread's sums.
  template <class F>
  DEVICE void each(F f) const {
    const int lane = threadIdx.x % kWarp;
    const int row = first_row() + lane / 4, column = first_column() + lane % 4 * 2;
#pragma unroll
    for (int n = 0; n < kDown * kAcross * 4; ++n) {
      const int down = n / 4 / kAcross, across = n / 4 % kAcross;
      f(row + 16 * down + n % 4 / 2 * 8, column + 8 * across + n % 2, sums[down][across][n % 4]);
    }
  }

 private:
  static DEVICE int first_row() { return threadIdx.x / kWarp % (Rows / WarpRows) * WarpRows; }
  static DEVICE int first_column() { return threadIdx.x / kWarp / (Rows / WarpRows) * WarpColumns; }

  template <class Entry>
  DEVICE void add(const Stage& stage, int k, Entry entry) {
    double right[2][kAcross];
#pragma unroll
    for (int n = 0; n < 2 * kAcross; ++n) {
      right[n % 2][n / 2] = stage.right.read(first_column() + n / 2 * 8, k + n % 2 * 4);
    }
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      double left[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        left[n] = entry(stage.left.read(first_row() + 16 * m + n % 2 * 8, k + n / 2 * 4));
      }
#pragma unroll
      for (int n = 0; n < kAcross; ++n) mma_f64(sums[m][n], left, right[0][n], right[1][n]);
    }
  }
};
