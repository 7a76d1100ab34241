// The state of solvers that share all of a half-step among the whole device.
//
// A half-step is a product, which turns one side's factors into the other's sums, and an update of
// that side's points. With x a potential over eps, a factor is `weight * exp(x)` in float64. For a
// product in the log domain, factors and sums are logarithms in the working type.
#pragma once

#include "sinkhorn.cuh"

// If no factor or entry of the kernel is above kWidestFactor, underflow takes less than a rounding
// from a sum that is above its inverse.
constexpr double kWidestFactor = 0x1p448, kWidestExponent = 448 * kLn2;

// One side of every problem. A problem's points are shared among `chunks` blocks, and a point's
// `slices` partial sums among `lanes` threads.
struct Points {
  i64 size, chunks, slices, lanes;
  i64 weights, potentials, factors, sums;  // Offsets in scratch.
};

// Sums over the points of a chunk. The host reads the errors.
enum Note {
  kEarlierError,
  kRowError,
  kColumnError,
  kRowUtility,
  kColumnUtility,
  kPlanMass,
  kRowMass,
  kColumnMass
};

struct Scalings {
  Points side[2];
  i64 groups, chunks;  // The most that a side has, and the pitch of the notes.
  i64 logarithms;
  i64 attempt;               // Whether anything out of range should make the error NaN.
  i64 notes, masses, sigma;  // Offsets in scratch.
};

template <class T>
DEVICE T* part(u8* scratch, i64 offset) {
  return reinterpret_cast<T*>(scratch + offset);
}

// The width of the pair primitives' kernel for the cost `distance^power`.
template <class W>
DEVICE void set_sigma(const Scalings& all, u8* scratch, W eps, i64 power) {
  *part<W>(scratch, all.sigma) = !(eps > 0) ? not_a_number<W>() : power == 1 ? eps : sqrt(eps / 2);
}

// The points of one side of one problem, as a block sees them.
template <class W>
struct Chunk {
  const Scalings& all;
  const Points& is;
  u8* scratch;
  i64 group, index;

  DEVICE Chunk(const Scalings& all, u8* scratch, int s, i64 group, i64 index)
      : all(all), is(all.side[s]), scratch(scratch), group(group), index(index) {}

  // For a launch with `all.chunks` blocks to a problem.
  DEVICE Chunk(const Scalings& all, u8* scratch, int s)
      : Chunk(all, scratch, s, blockIdx.x / u32(all.chunks), blockIdx.x % u32(all.chunks)) {}

  DEVICE double& weight(i64 i) const { return at<double>(is.weights, i); }
  DEVICE double& potential(i64 i) const { return at<double>(is.potentials, i); }
  DEVICE double mass(int s) const { return part<double>(scratch, all.masses)[2 * group + s]; }

  template <class T>
  DEVICE T& at(i64 offset, i64 i) const {
    return part<T>(scratch, offset)[group * is.size + i];
  }

  // For a launch with `all.chunks` blocks to a problem: calls `body` for this thread's points.
  template <class Body>
  DEVICE void each(Body body) const {
    for (i64 i = index * kThreads + threadIdx.x; i < is.size; i += all.chunks * kThreads) body(i);
  }

  DEVICE void set(i64 i, double x, double weight) const {
    potential(i) = x;
    if (all.logarithms) {
      at<W>(is.factors, i) = weight == 0 ? -infinity<double>() : x + log(weight);
    } else {
      set_factor(i, weight * exp(x));
    }
  }

  DEVICE void set_factor(i64 i, double factor) const {
    at<double>(is.factors, i) = factor <= kWidestFactor ? factor : not_a_number<double>();
  }

  // The part of a point's sum that one of `lanes` threads takes.
  DEVICE double partial_sum(i64 i, int lane, int lanes) const {
    if (all.logarithms) return at<W>(is.sums, i);
    const int slices = is.slices;
    const i64 pitch = all.groups * is.size;
    const double* from = &at<double>(is.sums, i) + lane * pitch;
    double sum = 0;
#pragma unroll 1
    for (int first = lane; first < slices; first += 8 * lanes) {
      // These loads are under way together, which those of a loop's remainder would not be.
      double parts[8];
#pragma unroll
      for (int n = 0; n < 8; ++n, from += lanes * pitch) {
        parts[n] = first + n * lanes < slices ? *from : 0;
      }
#pragma unroll
      for (double part : parts) sum += part;
    }
    return sum;
  }

  DEVICE double logarithm(double sum) const {
    const double x = all.logarithms ? sum : log(sum);
    return all.attempt && !(fabs(x) <= kWidestExponent) ? not_a_number<double>() : x;
  }

  DEVICE double* notes(int which) const {
    return part<double>(scratch, all.notes) + (which * all.groups + group) * all.chunks;
  }

  // The whole block calls these two. Chunks that a side lacks keep the zeros of `clear`.
  DEVICE void note(int which, double own) const {
    own = block_sum(own);
    if (threadIdx.x == 0) notes(which)[index] = own;
  }
  DEVICE double noted(int which) const {
    return block_sum(threadIdx.x < all.chunks ? notes(which)[threadIdx.x] : 0);
  }

  DEVICE void clear() const {
    if (threadIdx.x < kRowMass) notes(threadIdx.x)[index] = 0;
  }
};

// Combines each aligned group of `lanes` lanes. All 32 call it.
template <class Op>
DEVICE double across_lanes(double x, int lanes, Op op) {
  for (int step = lanes / 2; step > 0; step /= 2) x = op(x, shuffle_xor(x, step));
  return x;
}

DEVICE double across_lanes(double x, int lanes) {
  return across_lanes(x, lanes, [](double p, double q) { return p + q; });
}

// Kernels take omega - 1 among their addresses, as a multiple of this.
constexpr double kGainUnit = 0x1p-16;
