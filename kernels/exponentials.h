// exp, sigmoid and tanh on vectors, to a few units in the last place. A NaN stays one.
#pragma once

#include "vector.h"

namespace fnn {

// exp(x) is `power * (1 + rest)`, with `power` a power of two.
struct Exponential {
  Vec power, rest;

  // x is clamped to where the result is a normal float.
  explicit FNN_INLINE Exponential(Vec x) {
    x = x < -87.0F ? splat(-87.0F) : x;
    x = x > 87.0F ? splat(87.0F) : x;
    // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    constexpr float kRounder = 12582912.0F + 127;
    const Vec shifted = x * 1.44269504F + kRounder, whole = shifted - kRounder;
    const Vec r = x - whole * 0.693359375F + whole * 2.12194440e-4F;  // ln 2 in two parts
    Vec series = r * (1.0F / 5040) + 1.0F / 720;
    for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F}) series = series * r + term;
    power = reinterpret_cast<Vec>(reinterpret_cast<Bits>(shifted) << 23);
    rest = series * (r * r) + r;
  }
};

FNN_INLINE Vec exp(Vec x) {
  const Exponential e(x);
  return x < -87.0F ? Vec{} : e.power * e.rest + e.power;
}

FNN_INLINE Vec sigmoid(Vec x) { return x < -87.0F ? Vec{} : 1.0F / (1.0F + exp(-x)); }

FNN_INLINE Vec tanh(Vec x) {
  const Exponential e(x + x);
  const Vec less_one = e.power * e.rest + (e.power - 1.0F);
  return less_one / (less_one + 2.0F);
}

}  // namespace fnn
