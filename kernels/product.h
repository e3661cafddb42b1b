// The matrix product under every kernel: register tiles, and the packing that feeds them.
#pragma once

#include <array>

#include "vector.h"

namespace fnn {

// Element (i, j) is at `data[i * row + j * column]`.
struct Strided {
  const float* data;
  Index row, column;
};

// Element (i, j) is at `data[rows[i] + columns[j]]`, which can lay windows over an image.
struct Indexed {
  const float* data;
  const Index *rows, *columns;
};

// The right side of a product. Each of its rows can be read up to a whole vector.
struct Right {
  const float* data;
  Index row;  // the distance between rows, or 0 for what `pack` wrote

  static Right packed(const float* data) { return {data, 0}; }
};

// The result of a product, whose rows are contiguous.
struct Result {
  float* data;
  Index row;
  bool add = false;  // to what is there
};

// (rows, depth) times (depth, columns).
struct Extent {
  Index rows, depth, columns;
};

// The columns of the next panel, when so many are left. A register tile is one panel wide.
constexpr Index panel_width(Index left) {
  constexpr Index kWidest = (kRegisters == 16 ? 3 : 4) * kLanes;
  return padded(left) <= kWidest ? padded(left) : kRegisters / 8 * kLanes;
}

// Copies (depth, columns) into panels, each contiguous: `depth * padded(columns)` floats in all.
// One of the strides of `from` is 1.
void pack(Strided from, Index depth, Index columns, float* to);

// Copies (rows, columns) to (columns, rows). The two `row`s are the distances between rows.
void transpose(const float* from, Index from_row, Index rows, Index columns, float* to,
               Index to_row);

// Two arrays that a product fetches while it runs.
using Wanted = std::array<Lookahead, 2>;

// An element is summed in an order that only `extent.depth` decides.
void multiply(Extent extent, Strided left, Right right, Result result, Wanted* wanted = nullptr);
void multiply(Extent extent, Indexed left, Right right, Result result, Wanted* wanted = nullptr);

}  // namespace fnn
