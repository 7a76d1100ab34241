// The products of tensor cores. They take much of an emulated kernel's time, and so are optimised
// once rather than built with each kernel.
#pragma once

namespace emulator {

enum Factor { kFloat16, kBFloat16, kTF32 };

// A lane's registers in a product of 16 by 8 sums.
struct Fragments {
  void* d;
  const void *a, *b;
};

// Points of 16-bit values in shared memory, in swizzled lines of 64 or 128 bytes. If `across`, a
// line has one feature of 64 points.
struct Points {
  const void* first;
  int line_bytes;
  bool across;
};

// d (64 x columns) += a (64 x features) b^T, from row `row` of a on.
struct GroupProduct {
  float* d;
  Points a, b;
  Factor factor;
  int row, columns, features;
};

// Each is a collective of a whole warp.
void multiply_warp(Fragments own, Factor factor, bool hopper);
void multiply_doubles(Fragments own);
void multiply_group(GroupProduct own);

}  // namespace emulator
