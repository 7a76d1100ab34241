// A block's tile of A Bᵀ on the float64 tensor cores, from operands that are read where they lie.
//
// An operand has any dtype, and a line for each row or column of the tile. Chunks of the depth
// pass through stages of shared memory, in the order in which the operand has them.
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

// One chunk of an operand in shared memory. Padding avoids bank conflicts in `read`. Lines of 16
// or 32 float64 are permuted instead, since copies to them are faster if they stay aligned.
template <class How, int Count, int Depth>
struct Slab {
  using T = typename How::T;
  static constexpr int kInner = How::kAlongDepth ? Depth : Count;
  static constexpr int kOuter = How::kAlongDepth ? Count : Depth;
  static constexpr bool kPermuted = How::kAlongDepth && sizeof(T) == 8 && Depth % 16 == 0;
  static constexpr int kPad = kPermuted           ? 0
                              : !How::kAlongDepth ? 32 / sizeof(T)
                              : sizeof(T) < 4     ? 16 / sizeof(T)
                                                  : 4;
  static constexpr int kPitch = kInner + kPad;

  alignas(16) T at[kOuter * kPitch];

  // Starts to copy the chunk from `start` on, with zeros beyond `depth` and the last line.
  template <int Threads>
  DEVICE void fetch(const Lines& from, i64 start, i64 depth) {
    constexpr int kRuns = kInner / How::kRun, kEven = kRuns & -kRuns;
    constexpr int kAbreast = kEven < Threads ? kEven : Threads, kDown = Threads / kAbreast;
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
        if (n + kDown > kOuter && outer + n >= kOuter) break;
        T* const to = at + (kDown % 4 ? place(outer + n, inner) : place(outer, inner) + n * kPitch);
        if constexpr (How::kRun * sizeof(T) < 4) {
          *to = n < valid ? *source : T{};
        } else {
          copy_async<How::kRun * sizeof(T)>(to, source, n < valid);
        }
      }
    }
  }

  DEVICE T operator()(int line, int k) const {
    return at[How::kAlongDepth ? place(line, k) : place(k, line)];
  }

  // This lane's value, in the eight lines from `line` on and the four places from `k` on.
  DEVICE T read(int line, int k) const {
    const int own = threadIdx.x % kWarp / 4;
    k += threadIdx.x % 4;
    return kPermuted ? at[line * kPitch + place(own, k)] : (*this)(line + own, k);
  }

 private:
  static DEVICE int place(int outer, int inner) {
    return outer * kPitch + (kPermuted ? inner ^ (outer & 3) << 2 : inner);
  }
};

// A block has Rows by Columns sums, and each warp WarpRows by WarpColumns of them.
template <class A, class B, int Rows, int Columns, int WarpRows, int WarpColumns, int Depth,
          int Stages>
struct DoubleTile {
  using Left = typename A::T;
  using Right = typename B::T;
  static constexpr int kRows = Rows, kColumns = Columns, kDepth = Depth, kStages = Stages;
  static constexpr int kWarpsDown = Rows / WarpRows, kWarpsAcross = Columns / WarpColumns;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarp;
  static constexpr int kDown = WarpRows / 16, kAcross = WarpColumns / 8;

  struct Stage {
    Slab<A, Rows, Depth> left;
    Slab<B, Columns, Depth> right;
  };

  const Lines a, b;
  const i64 depth;
  double sums[kDown][kAcross][4] = {};

  DEVICE DoubleTile(const Lines& a, const Lines& b, i64 depth) : a(a), b(b), depth(depth) {}

  // Calls f(stage, start) for each chunk of the depth.
  template <class F>
  DEVICE void sweep(F f) const {
    fetch_first();
    int slot = 0;
#pragma unroll 1
    for (i64 start = 0; start < depth; start += Depth, slot = after(slot)) {
      await();
      f(stage(slot), start);
      fetch(before(slot), start + (Stages - 1) * Depth);
    }
    copy_wait<0>();
  }

  // `entry` turns a value of A, or a zero from beyond its edges, into the factor.
  template <class Entry>
  DEVICE void multiply(Entry entry) {
    sweep([&](const Stage& stage, i64) {
#pragma unroll
      for (int k = 0; k < Depth; k += 8) {
        const Across right = across(stage, k, Widen{});
#pragma unroll
        for (int m = 0; m < kDown; ++m) {
          add(m, down(stage, m, k, [&](Left value, int) { return entry(value); }), right);
        }
      }
    });
  }

  // Reads the factors for 16 rows while the products of the last 16 run, also across a barrier.
  // That takes more registers. The reader is also asked for the first factors beyond the depth.
  //
  // The depth is padded to so many chunks, which are unrolled. If they are several, the reader is
  // told of each step of eight places among them, `before` it adds to 16 rows.
  template <int Chunks = 1, class Reader>
  DEVICE void multiply_ahead(Reader&& reader) {
    constexpr int kSteps = Depth / 8 * kDown;
    fetch_first();
    await();
    int slot = 0;
    Across right = reader.across(stage(0), 0, 0);
    Down left = reader.down(stage(0), 0, 0);
#pragma unroll 1
    for (i64 start = 0; start < depth;) {
#pragma unroll
      for (int n = 0; n < Chunks; ++n, start += Depth) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const int next = (step + 1) % kSteps, m = next % kDown, k = next / kDown * 8;
          if (next == 0) await(), slot = after(slot);
          const i64 chunk = next ? start : start + Depth;
          const Across next_right = m ? right : reader.across(stage(slot), k, chunk);
          const Down next_left = reader.down(stage(slot), m, k);
          if (step == 0) fetch(before(slot), start + (Stages - 1) * Depth);
          if constexpr (Chunks > 1) reader.before((n * kSteps + step) / kDown, step % kDown);
          add(step % kDown, left, right);
          left = next_left, right = next_right;
        }
        reader.end_chunk(start);
        settle();
      }
    }
    copy_wait<0>();
  }

  // The reader of a plain product.
  struct Plain {
    DEVICE auto across(const Stage& stage, int k, i64) const {
      return DoubleTile::across(stage, k, Widen{});
    }
    DEVICE auto down(const Stage& stage, int m, int k) const {
      return DoubleTile::down(stage, m, k, Widen{});
    }
    DEVICE void end_chunk(i64) const {}
  };

  // A lane's factors for eight places of the depth: those of 16 rows, and of all the warp's
  // columns. They are f(value, half), where the half of the eight places is 0 or 1.
  using Down = Vector<double, 4>;
  using Across = Vector<double, 2 * kAcross>;

  template <class F>
  static DEVICE Down down(const Stage& stage, int m, int k, F f) {
    Down left;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      left.at[n] = f(stage.left.read(first_row() + 16 * m + n % 2 * 8, k + n / 2 * 4), n / 2);
    }
    return left;
  }

  template <class F>
  static DEVICE Across across(const Stage& stage, int k, F f) {
    Across right;
#pragma unroll
    for (int n = 0; n < 2 * kAcross; ++n) {
      right.at[n] = f(stage.right.read(first_column() + n / 2 * 8, k + n % 2 * 4), n % 2);
    }
    return right;
  }

  // A thread's sums are pairs of neighbours, one in each block of 8 by 8. This calls f(r, n, pair)
  // for the pair in row(r) that starts at column(n).
  template <class F>
  DEVICE void each_pair(F f) {
#pragma unroll
    for (int n = 0; n < 2 * kDown * kAcross; ++n) {
      const int r = n / kAcross;
      f(r, n % kAcross, &sums[r / 2][n % kAcross][r % 2 * 2]);
    }
  }

  static DEVICE int warp_down() { return threadIdx.x / kWarp % kWarpsDown; }
  static DEVICE int warp_across() { return threadIdx.x / kWarp / kWarpsDown; }
  static DEVICE int row(int r) { return first_row() + 8 * r + threadIdx.x % kWarp / 4; }
  static DEVICE int column(int n) { return first_column() + 8 * n + threadIdx.x % 4 * 2; }

  // Calls f(row, column, sum) for this thread's sums.
  template <class F>
  DEVICE void each(F f) {
    each_pair([&](int r, int n, double* pair) {
      f(row(r), column(n), pair[0]), f(row(r), column(n) + 1, pair[1]);
    });
  }

 private:
  struct Widen {
    template <class E>
    DEVICE double operator()(E value, int) const {
      return convert<double>(value);
    }
  };

  static DEVICE int first_row() { return warp_down() * WarpRows; }
  static DEVICE int first_column() { return warp_across() * WarpColumns; }
  static DEVICE Stage& stage(int slot) { return dynamic_shared<Stage>()[slot]; }
  static DEVICE int before(int slot) { return (slot ? slot : Stages) - 1; }
  static DEVICE int after(int slot) { return slot + 1 < Stages ? slot + 1 : 0; }

  DEVICE void add(int m, const Down& left, const Across& right) {
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
      mma_f64(sums[m][n], left.at, right.at[2 * n], right.at[2 * n + 1]);
    }
  }

  // ptxas 13.0 does not make a loop's first product wait for the last one of the pass before. That
  // gives wrong sums if both add to the same ones, as they may where a warp has few. An addition
  // does wait, and that of 0 is not optimised away, since it turns −0 into 0.
  DEVICE void settle() {
    if constexpr (kDown * kAcross <= 3) {
#pragma unroll
      for (int n = 0; n < kDown * kAcross; ++n) sums[n / kAcross][n % kAcross][0] += 0.0;
    }
  }

  // It has no branch, so that its instructions fill the gaps between products.
  DEVICE void fetch(int slot, i64 start) const {
    stage(slot).left.template fetch<kThreads>(a, start, depth);
    stage(slot).right.template fetch<kThreads>(b, start, depth);
    copy_commit();
  }

  DEVICE void fetch_first() const {
#pragma unroll 1
    for (int slot = 0; slot < Stages - 1; ++slot) fetch(slot, slot * Depth);
  }

  static DEVICE void await() {
    copy_wait<Stages - 2>();
    __syncthreads();  // The next stage is whole, and everyone has read the last.
  }
};
