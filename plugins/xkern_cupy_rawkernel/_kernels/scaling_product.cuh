// Products of exp(-C / eps) with columns of float64 factors, on the float64 tensor cores.
//
// The kernel matrix is never stored. Each entry has the working type's digits and float64's range,
// and none is much less than 2^-1000. An entry that is NaN or too large makes NaN of its row's
// sums, and of some others.
#pragma once

#include "scalings.cuh"

// The factors are a dense array of (groups, columns, depth). The depth is cut into slices, each
// with sums of its own: (slices, groups, columns, rows), or on an axis (groups, rows, columns).
struct ScalingProduct {
  i64 groups, columns, rows, depth, slices, slice_length;
  Strided cost;
  double step;
};

constexpr double kLeastExponent = -1000 * kLn2;

DEVICE double wide_exp(double x) {
  const auto [mantissa, power] = split_moderate_exp(max(x, kLeastExponent));
  const u32 high = __double2hiint(mantissa) + power * kUnit<double>;
  return __hiloint2double(high, __double2loint(mantissa));
}

// The mantissa's bits are moved, since a conversion would share the exponential's slow unit.
DEVICE double wide_exp(float x) {
  const auto [mantissa, power] = split_moderate_exp(max(x, float(kLeastExponent)));
  const u32 bits = __float_as_uint(mantissa), rebiased = power + kBias<double> - kBias<float>;
  return __hiloint2double((bits >> 3) + rebiased * kUnit<double>, bits << 29);
}

// The entries of the kernel, and whether all so far were in range.
template <class W>
struct Entries {
  W scale;
  bool sound = true;

  DEVICE explicit Entries(W eps) : scale(-1 / eps) {}

  template <class T>
  DEVICE double operator()(T cost) {
    const W exponent = convert<W>(cost) * scale;
    sound &= exponent <= W(kWidestExponent);
    return wide_exp(exponent);
  }
};

// A block's share: Rows rows from `top`, Columns columns from `left`, and a slice of the depth.
template <int Rows, int Columns>
struct Share {
  i64 left, top, slice, group, first, stop;

  DEVICE explicit Share(const ScalingProduct& is) {
    const u32 across = (is.columns + Columns - 1) / Columns, down = (is.rows + Rows - 1) / Rows;
    left = blockIdx.x % across * Columns;
    top = i64(blockIdx.x / across % down) * Rows;
    slice = blockIdx.x / (across * down) % u32(is.slices);
    group = blockIdx.x / (across * down * u32(is.slices));
    first = slice * is.slice_length, stop = min(first + is.slice_length, is.depth);
  }
};
