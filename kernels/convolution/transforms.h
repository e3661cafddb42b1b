// Winograd's transforms between a square patch of pixels and its 6x6 terms.
//
// A correlation is `reduce(expand(pixels) * expand(window))`, where the side of each patch says
// which matrix is meant: 6 for pixels, 3 or 5 for a window, and 4 or 2 for the outputs. `reduce` is
// the transpose of `expand`, so the same two functions give both gradients.
#pragma once

#include <cstdint>

#include "convolution/forms.h"
#include "vector.h"

namespace fnn::winograd {

constexpr Index kTerms = kTile * kTile;

// Polynomials are evaluated at 0, ±kA, ±kB and infinity. These round less than ±1 and ±2 do.
constexpr float kA = 0.625F, kB = 1.5F, kAA = kA * kA, kBB = kB * kB;
// Lagrange's denominators, which the window takes since it is transformed least often.
constexpr float kOverZero = 1 / (kAA * kBB);
constexpr float kOverA = 1 / (2 * kAA * (kAA - kBB)), kOverB = 1 / (2 * kBB * (kBB - kAA));

FNN_INLINE void divide(Vec (&terms)[kTile]) {
  terms[0] *= kOverZero;
  terms[1] *= kOverA, terms[2] *= kOverA;
  terms[3] *= kOverB, terms[4] *= kOverB;
}

// The polynomial with these coefficients at `point` and at its negative.
template <int Side>
FNN_INLINE void evaluate(const Vec (&d)[Side], float point, Vec* pair) {
  Vec even = d[0], odd = d[1];
  if constexpr (Side > 2) even += point * point * d[2];
  if constexpr (Side > 3) odd += point * point * d[3];
  if constexpr (Side > 4) even += point * point * point * point * d[4];
  pair[0] = even + point * odd, pair[1] = even - point * odd;
}

template <int Side>
FNN_INLINE void expand(const Vec (&d)[Side], Vec (&terms)[kTile]) {
  if constexpr (Side == kTile) {
    const Vec even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
    const Vec even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
    terms[0] = d[4] - (kAA + kBB) * d[2] + kAA * kBB * d[0];
    terms[1] = even_a + kA * odd_a, terms[2] = even_a - kA * odd_a;
    terms[3] = even_b + kB * odd_b, terms[4] = even_b - kB * odd_b;
    terms[5] = d[5] - (kAA + kBB) * d[3] + kAA * kBB * d[1];
  } else {
    terms[0] = d[0], terms[5] = d[Side - 1];
    evaluate(d, kA, terms + 1);
    evaluate(d, kB, terms + 3);
    if constexpr (Side % 2 == 1) divide(terms);
  }
}

template <int Side>
FNN_INLINE void reduce(Vec (&m)[kTile], Vec (&d)[Side]) {
  if constexpr (Side % 2 == 1) divide(m);
  const Vec sum_a = m[1] + m[2], gap_a = m[1] - m[2], sum_b = m[3] + m[4], gap_b = m[3] - m[4];
  if constexpr (Side == kTile) {
    d[0] = kAA * kBB * m[0];
    d[1] = kAA * kBB * m[5] - kA * kBB * gap_a - kB * kAA * gap_b;
    d[2] = -(kAA + kBB) * m[0] - kBB * sum_a - kAA * sum_b;
    d[3] = kA * gap_a + kB * gap_b - (kAA + kBB) * m[5];
    d[4] = m[0] + sum_a + sum_b;
    d[5] = m[5];
  } else {
    d[0] = m[0] + sum_a + sum_b;
    d[1] = kA * gap_a + kB * gap_b;
    if constexpr (Side > 2) d[2] = kAA * sum_a + kBB * sum_b;
    if constexpr (Side > 3) d[3] = kA * kAA * gap_a + kB * kBB * gap_b;
    if constexpr (Side > 4) d[4] = kAA * kAA * sum_a + kBB * kBB * sum_b;
    d[Side - 1] += m[5];
  }
}

// A set of the pixels of a patch.
using Pixels = std::uint64_t;
constexpr Pixels pixel(Index i, Index j) { return Pixels{1} << (i * 8 + j); }

// The pixels of rows [0, height) and columns [0, width).
constexpr Pixels square(Index height, Index width) {
  return (pixel(0, width) - 1) * (0x010101010101U & (pixel(height, 0) - 1));
}

// Pixel (i, j) is at `corner + i * row + j * column`, if it is one of those `inside`.
struct Patch {
  Index corner, row, column;
  Pixels inside;

  Index at(Index i, Index j) const { return corner + i * row + j * column; }
};

// Calls `visit(j, whether that pixel is inside)` along row i. Most rows need only one test.
template <int Side, class Visit>
FNN_INLINE void each_inside(Patch patch, int i, const Visit& visit) {
  const Pixels inside = patch.inside >> (8 * i) & square(1, Side);
  if (inside == square(1, Side)) {
    FNN_UNROLL
    for (int j = 0; j < Side; ++j) visit(j, true);
  } else {
    FNN_UNROLL
    for (int j = 0; j < Side; ++j) visit(j, __builtin_expect((inside & pixel(0, j)) != 0, 1) != 0);
  }
}

// Term t of the patch's `channels` goes to `terms + t * step`, padded to a whole vector.
template <int Side>
void to_terms(const float* image, Patch patch, Index channels, float* terms, Index step) {
  each_vector(channels, [=](Index c, auto lanes) FNN_INLINED {
    Vec rows[Side][kTile], line[Side], result[kTile];
    for (int i = 0; i < Side; ++i) {
      each_inside<Side>(patch, i, [&](int j, bool inside) FNN_INLINED {
        line[j] = inside ? lanes.load(image + (patch.at(i, j) + c)) : Vec{};
      });
      expand(line, rows[i]);
    }
    float* to = terms + c;
    for (int j = 0; j < kTile; ++j) {
      FNN_UNROLL
      for (int i = 0; i < Side; ++i) line[i] = rows[i][j];
      expand(line, result);
      FNN_UNROLL
      for (int i = 0; i < kTile; ++i, to += step) Whole::store(to, result[i]);
    }
  });
}

// Tiles of pixels overlap, so those are added to the image. Other patches are written to it.
template <int Side>
void from_terms(const float* terms, Index step, Index channels, Patch patch, float* image) {
  each_vector(channels, [=](Index c, auto lanes) FNN_INLINED {
    Vec columns[kTile][Side], line[kTile], result[Side];
    const float* from = terms + c;
    for (int j = 0; j < kTile; ++j) {
      FNN_UNROLL
      for (int i = 0; i < kTile; ++i, from += step) line[i] = Whole::load(from);
      reduce(line, columns[j]);
    }
    for (int i = 0; i < Side; ++i) {
      FNN_UNROLL
      for (int j = 0; j < kTile; ++j) line[j] = columns[j][i];
      reduce(line, result);
      each_inside<Side>(patch, i, [&](int j, bool inside) FNN_INLINED {
        if (!inside) return;
        float* to = image + (patch.at(i, j) + c);
        lanes.store(to, Side == kTile ? lanes.load(to) + result[j] : result[j]);
      });
    }
  });
}

}  // namespace fnn::winograd
