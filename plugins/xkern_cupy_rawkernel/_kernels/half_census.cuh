// A census of two half-precision clouds, which bounds what subnormal values cost their products.
//
// Tensor cores sum a step of 16 features at once, and cut its terms 25 bits below the exponent of
// the greatest product. A subnormal float16 counts as 2^-14 there, so a step can lose 2^-35 times
// its other factor. The bound has room for a loss of ε·√d/4 times a sum's mass, which is the sum of
// the sizes of its terms.
#pragma once

#include "common.cuh"

// A mass hides the loss of so many features, if it is at least this times their greatest factor.
DEVICE float mass_for(int features, i64 all_features) {
  return 0x1p-10f * ((features + 15) / 16) * approx_rsqrt(all_features);
}

// Raises a number in shared memory to the greatest of the lanes'. The whole warp calls it.
DEVICE void raise_to_greatest(int& number, int own) {
  const int all = __reduce_max_sync(kAllLanes, own);
  if (threadIdx.x % kWarp == 0) atomicMax(&number, all);
}

// No field is negative, and that of two censuses together is the greater. That of nothing is 0.
struct Census {
  static constexpr int kWords = 16, kUsed = 10, kFaintest = 0x7fffffff;

  struct Cloud {
    // The bits of its greatest size, unless that is subnormal.
    int greatest;
    // It is not 0 if a value is subnormal. As in `pair_subnormals.cuh`, others may count too.
    int subnormal;
    // The bits of two floats, as described at `is_dense`.
    int spread, inverse;

    DEVICE int exponent() const { return min(max(greatest >> 10, 1), 30) - 15; }

    // Times 2 to this, no value is subnormal. If it `is_scalable`, none overflows either.
    DEVICE int shift() const { return subnormal ? 10 : 0; }
    DEVICE bool is_scalable() const { return exponent() + shift() <= 15; }
  } clouds[2];

  // kFaintest less the bits of the least sum but for 0. It is kFaintest if a point has a sign.
  int faintness;
  // The bits of the greatest size of gamma, for bfloat16.
  int gamma;
  int unused[kWords - kUsed];

  DEVICE int& operator[](int word) { return reinterpret_cast<int*>(this)[word]; }

  // Adds those of the lanes to one in shared memory. The whole warp calls it.
  DEVICE void add(Census& own) {
    const int lane = threadIdx.x % kWarp;
    int found = 0;
#pragma unroll
    for (int word = 0; word < kUsed; ++word) {
      const int all = __reduce_max_sync(kAllLanes, own[word]);
      if (lane == word) found = all;
    }
    if (found) atomicMax(&(*this)[lane], found);
  }

  // Of bfloat16, as in `pair_subnormals.cuh`.
  DEVICE float partner() const {
    auto met = [&](int n) { return clouds[1 - n].subnormal ? clouds[n].greatest : 0; };
    return __int_as_float(max(met(0), met(1)) << 16);
  }

  // Whether every pair has enough mass, by the geometric means of its two points.
  //
  // Read as a logarithm, a value's bits b give 2^(b/1024 - 15), with b = 0 if it is subnormal. That
  // is at most its size plus 2^-15, and at most M: the greater of 2^-14 and the point's greatest
  // size. Let G be its geometric mean over n features. Then
  //
  //   mass ≥ n·(Gx·Gy - 2^-15·(Mx + My)),
  //
  // which is enough if Gx·Gy ≥ c·(Mx + My), with c = 2^-15 + mass_for(n) / n. A cloud has the
  // greatest c·M/G as its spread and the greatest 1/G as its inverse, of all points that are finite
  // and not 0.
  DEVICE bool is_dense() const {
    auto term = [&](int n) {
      return __int_as_float(clouds[n].spread) * __int_as_float(clouds[1 - n].inverse);
    };
    return term(0) + term(1) <= 0.99f;
  }

  // A sum of so many features is sound if its mass is at least this, which is 0 if all are sound.
  DEVICE float least_mass(int features, i64 all_features) const {
    auto met = [&](int n) {
      return clouds[1 - n].subnormal ? __int_as_float(127 + clouds[n].exponent() << 23) : 0;
    };
    return is_dense() ? 0 : mass_for(features, all_features) * max(met(0), met(1));
  }

  // Without signs, a sum is at most its mass, and is 0 only if that is.
  DEVICE bool is_sound(int features, i64 all_features) const {
    return kFaintest - faintness >= __float_as_int(least_mass(features, all_features));
  }
};
