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

// One chunk of an operand in shared memory. Its layout avoids bank conflicts in `read`.
template <class How, int Count, int Depth, bool Scalar>
struct Slab {
  using T = typename How::T;
  static constexpr int kInner = How::kAlongDepth ? Depth : Count;
  static constexpr int kOuter = How::kAlongDepth ? Count : Depth;
  static constexpr int kPitch =
      How::kAlongDepth ? Depth : Count + 32 / sizeof(T) / (Scalar ? 1 : 2);
  static_assert(Depth * sizeof(T) >= 128 || !How::kAlongDepth);

  alignas(16) T at[kOuter * kPitch];

  static DEVICE int place(int outer, int inner) {
    if (Scalar)
      return outer * kPitch +
             (How::kAlongDepth ? inner ^ outer % (32 / int(sizeof(T))) * 4 : inner);
    return outer * kPitch + (How::kAlongDepth ? inner ^ outer % (16 / int(sizeof(T))) * 8 : inner);
  }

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
#pragma unroll
    for (int part = 0; part < kRuns; part += kAbreast) {
      const int inner = (part + threadIdx.x % kAbreast) * How::kRun;
      const int valid = inner < inners ? outers - outer : 0;
      const T* source = static_cast<const T*>(from.first) + outer * far + inner * near +
                        start * (How::kAlongDepth ? near : far);
#pragma unroll
      for (int n = 0; n < kOuter; n += kDown, source += kDown * far) {
        const int to =
            kDown % (32 / sizeof(T)) ? place(outer + n, inner) : place(outer, inner) + n * kPitch;
        copy_async<How::kRun * sizeof(T)>(at + to, source, n < valid);
      }
    }
  }

  // This lane's two values in a step of `mma_f64`, for the eight lines from `first + more` on.
  DEVICE void read(T (&two)[2], int first, int more, int step) const {
    const int lane = threadIdx.x % kWarp, line = first + lane / 4, k = 8 * step + lane % 4 * 2;
    if constexpr (Scalar) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int k = 8 * step + 4 * n + lane % 4;
        two[n] = at[How::kAlongDepth ? place(line, k) + more * kPitch : place(k, line) + more];
      }
    } else if constexpr (How::kAlongDepth) {
      load_vector(two, at + place(line, k) + more * kPitch);
    } else {
      two[0] = at[place(k, line) + more], two[1] = at[place(k + 1, line) + more];
    }
  }
};

// A block has Rows by Columns sums, and each warp WarpRows by WarpColumns of them.
template <class A, class B, int Rows, int Columns, int WarpRows, int WarpColumns, int Depth,
          int Stages, int Late = 0, bool Scalar = true>
struct DoubleTile {
  using Left = typename A::T;
  using Right = typename B::T;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kThreads = Rows / WarpRows * (Columns / WarpColumns) * kWarp;
  static constexpr int kDown = WarpRows / 16, kAcross = WarpColumns / 8;

  struct Stage {
    Slab<A, Rows, Depth, Scalar> left;
    Slab<B, Columns, Depth, Scalar> right;
  };

  double sums[kDown][kAcross][4];

  // `entry` turns a value of A, or a zero from beyond its edges, into the factor.
  template <class Entry>
  DEVICE void multiply(const Lines& a, const Lines& b, i64 depth, Entry entry) {
    Stage* const stages = dynamic_shared<Stage>();
    auto fetch = [&](int slot, i64 start) {
      if (start < depth) {
        stages[slot].left.template fetch<kThreads>(a, start, depth);
        stages[slot].right.template fetch<kThreads>(b, start, depth);
      }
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
      for (int step = 0; step < Depth / 8; ++step) {
        if (step == Late) fetch((slot ? slot : Stages) - 1, start + (Stages - 1) * Depth);
        add(stages[slot], step, entry);
      }
      if (Late == Depth / 8) fetch((slot ? slot : Stages) - 1, start + (Stages - 1) * Depth);
      slot = slot + 1 < Stages ? slot + 1 : 0;
    }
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
  DEVICE void add(const Stage& stage, int step, Entry entry) {
    double right[kAcross][2];
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
      Right two[2];
      stage.right.read(two, first_column(), 8 * n, step);
      right[n][0] = two[0], right[n][1] = two[1];
    }
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      Left upper[2], lower[2];
      stage.left.read(upper, first_row(), 16 * m, step);
      stage.left.read(lower, first_row(), 16 * m + 8, step);
      const double left[4] = {entry(upper[0]), entry(lower[0]), entry(upper[1]), entry(lower[1])};
#pragma unroll
      for (int n = 0; n < kAcross; ++n) mma_f64(sums[m][n], left, right[n][0], right[n][1]);
    }
  }
};
