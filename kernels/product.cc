#include "product.h"

#include <array>
#include <utility>

namespace fnn {
namespace {

// So many rows of a panel stay in the first cache. It also bounds the length of a running sum.
constexpr Index kMaxDepth = 288;

struct Panel {
  Strided left;
  const float* right;
  Index right_row, depth, columns;
  Result result;
};

template <int Rows, int Vectors>
FNN_INLINE void write(const Panel& panel, const Vec (&sums)[Rows][Vectors], float* to) {
  const Index row = panel.result.row, tail = panel.columns % kLanes;
  if (panel.result.add) {
    FNN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      FNN_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        if (j + 1 < Vectors || tail == 0) add_to(Whole{}, to + i * row + j * kLanes, sums[i][j]);
      }
    }
  } else {
    FNN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      FNN_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        if (j + 1 < Vectors || tail == 0) Whole::store(to + i * row + j * kLanes, sums[i][j]);
      }
    }
  }
  if (tail == 0) return;
  const Part lanes(tail);
  FNN_UNROLL
  for (int i = 0; i < Rows; ++i) {
    float* end = to + i * row + (Vectors - 1) * kLanes;
    lanes.store(end, sums[i][Vectors - 1] + (panel.result.add ? lanes.load(end) : Vec{}));
  }
}

// The rows of `panel` from `first` on, in `count` tiles.
template <int Rows, int Vectors>
void tiles(const Panel& given, Index first, Index count) {
  const Panel panel = given;  // which no store can alias
  for (Index row = first; row < first + count * Rows; row += Rows) {
    Vec sums[Rows][Vectors];
    FNN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      FNN_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] = Vec{};
    }
    const float *left = panel.left.data + row * panel.left.row, *right = panel.right;
    FNN_UNROLL_TWICE
    for (Index k = 0; k < panel.depth; ++k) {
      Vec columns[Vectors];
      FNN_UNROLL
      for (int j = 0; j < Vectors; ++j) columns[j] = Whole::load(right + j * kLanes);
      FNN_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vec factor = splat(left[i * panel.left.row]);
        FNN_UNROLL
        for (int j = 0; j < Vectors; ++j) sums[i][j] += factor * columns[j];
      }
      left += panel.left.column;
      right += panel.right_row;
    }
    write(panel, sums, panel.result.data + row * panel.result.row);
  }
}

template <int Vectors, int... Less>
FNN_INLINE void all_rows(const Panel& panel, Index rows, std::integer_sequence<int, Less...>) {
  static constexpr std::array kTiles = {&tiles<Less + 1, Vectors>...};
  constexpr Index kMost = sizeof...(Less);
  // A short tile waits on its own sums, so the last two share their rows evenly.
  const Index whole = rows % kMost == 0 ? rows / kMost : std::max<Index>(rows / kMost - 1, 0);
  if (whole > 0) kTiles[kMost - 1](panel, 0, whole);
  in_pieces({whole * kMost, rows}, kMost, 1,
            [&](Range rest) { kTiles[rest.size() - 1](panel, rest.first, 1); });
}

template <int Vectors>
FNN_INLINE void one_panel(const Panel& panel, Index rows) {
  if constexpr (Vectors > 1) {
    if (panel.columns <= (Vectors - 1) * kLanes) return one_panel<Vectors - 1>(panel, rows);
  }
  constexpr int kRows = std::min<int>(8, kRegisters * 3 / 4 / Vectors);
  all_rows<Vectors>(panel, rows, std::make_integer_sequence<int, kRows>());
}

using Quad = float __attribute__((vector_size(16)));

FNN_INLINE void transpose_four(const float* from, Index from_row, float* to, Index to_row) {
  Quad rows[4];
  FNN_UNROLL
  for (int i = 0; i < 4; ++i) std::memcpy(&rows[i], from + i * from_row, sizeof(Quad));
  FNN_UNROLL
  for (int round = 0; round < 2; ++round) {
    const Quad a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = Quad{a[0], c[0], a[1], c[1]};
    rows[1] = Quad{a[2], c[2], a[3], c[3]};
    rows[2] = Quad{b[0], d[0], b[1], d[1]};
    rows[3] = Quad{b[2], d[2], b[3], d[3]};
  }
  FNN_UNROLL
  for (int i = 0; i < 4; ++i) std::memcpy(to + i * to_row, &rows[i], sizeof(Quad));
}

}  // namespace

void transpose(const float* from, Index from_row, Index rows, Index columns, float* to,
               Index to_row) {
  const Index whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Index i = 0; i < whole_rows; i += 4) {
    for (Index j = 0; j < whole_columns; j += 4) {
      transpose_four(from + i * from_row + j, from_row, to + j * to_row + i, to_row);
    }
  }
  for (Index i = 0; i < rows; ++i) {
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to[j * to_row + i] = from[i * from_row + j];
    }
  }
}

void pack(Strided from, Index depth, Index columns, float* to) {
  // A few rows at a time, so that reading goes along them.
  const Index rows = from.column == 1 ? 8 : depth;
  for (Index top = 0; top < depth; top += rows) {
    for (Index first = 0; first < columns; first += panel_width(columns - first)) {
      const Index width = panel_width(columns - first), count = std::min(width, columns - first);
      float* panel = to + first * depth;
      if (from.column == 1) {
        for (Index k = top; k < std::min(depth, top + rows); ++k) {
          copy_padded(from.data + k * from.row + first, count, panel + k * width);
        }
      } else {
        if (count < width) std::fill_n(panel, depth * width, 0.0F);
        transpose(from.data + first * from.column, from.column, count, depth, panel, width);
      }
    }
  }
}

void multiply(Extent extent, Strided left, Right right, Result result) {
  const Index step = extent.depth <= kMaxDepth
                         ? extent.depth
                         : ceil_div(extent.depth, ceil_div(extent.depth, kMaxDepth));
  for (Index top = 0; top < extent.depth; top += step) {
    for (Index first = 0; first < extent.columns; first += panel_width(extent.columns - first)) {
      const Index width = panel_width(extent.columns - first);
      const bool packed = right.row == 0;
      const Index right_row = packed ? width : right.row;
      const Panel panel{{left.data + top * left.column, left.row, left.column},
                        right.data + (packed ? first * extent.depth : first) + top * right_row,
                        right_row,
                        std::min(step, extent.depth - top),
                        std::min(width, extent.columns - first),
                        {result.data + first, result.row, result.add || top > 0}};
      one_panel<kRegisters == 16 ? 3 : 4>(panel, extent.rows);
    }
  }
}

}  // namespace fnn
