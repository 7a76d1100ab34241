// What the kernels of a gradient by kept weights share. `_pair_weights.py` describes the method.
#pragma once

#include "pair_problem.cuh"

// A patch has so many pairs each way, and a flag for whether any of them is near.
constexpr int kPatch = kWarp;
// A block has the rows of a patch, and each of its warps so many of them.
constexpr int kWarpRows = 4, kPatchWarps = kPatch / kWarpRows, kPatchThreads = kPatchWarps * kWarp;

DEVICE i64 index_in(const Strides& s, i64 batch, i64 row, i64 inner) {
  return batch * s.batch + row * s.row + inner * s.inner;
}

// A centre and a scale for one feature.
struct Frame {
  double centre, weight;
};

// A result, as one of the blocks of pairs that add to it sees it.
template <class T>
struct Outlet {
  T* sums;
  T* rests;  // What rounding has lost of each of one problem's sums. Null if few blocks add to
             // them.
  bool resumes;

  DEVICE void add(i64 at, double value) const {
    T total = resumes ? sums[at] : 0, rest = T(value) + (resumes && rests ? rests[at] : 0);
    carry(total, rest);
    sums[at] = total;
    if (rests) rests[at] = rest;
  }
};

// Every `step`th value from `first` on, summed with compensation.
template <class T>
DEVICE double strided_sum(const T* values, i64 first, i64 end, i64 step) {
  double total = 0, rest = 0;
#pragma unroll 8
  for (i64 at = first; at < end; at += step) rest += values[at], carry(total, rest);
  return total;
}
