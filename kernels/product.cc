#include "product.h"

#include <array>
#include <utility>

namespace fnn {
namespace {

// So many rows of a panel stay in the first cache. It also bounds the length of a running sum.
constexpr Index kMaxDepth = 288;

struct Panel {
  const float* right;
  Index right_row, depth, columns;
  Result result;
  Wanted* wanted;
};

FNN_INLINE Index row_of(Strided left, Index i) { return i * left.row; }
FNN_INLINE Index row_of(Indexed left, Index i) { return left.rows[i]; }
FNN_INLINE Index column_of(Strided left, Index j) { return j * left.column; }
FNN_INLINE Index column_of(Indexed left, Index j) { return left.columns[j]; }

Strided from_column(Strided left, Index j) {
  return {left.data + j * left.column, left.row, left.column};
}
Indexed from_column(Indexed left, Index j) { return {left.data, left.rows, left.columns + j}; }

// The last vectors of some rows, where they are not whole.
__attribute__((noinline)) void write_ends(const Vec* ends, Index rows, Part lanes, Result result) {
  for (Index i = 0; i < rows; ++i) {
    float* to = result.data + i * result.row;
    lanes.store(to, result.add ? lanes.load(to) + ends[i] : ends[i]);
  }
}

template <int Rows, int Vectors>
FNN_INLINE void write(const Vec (&sums)[Rows][Vectors], Index tail, Result result) {
  const auto each_whole = [&](const auto& put) FNN_INLINED {
    FNN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      FNN_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        if (j + 1 < Vectors || tail == 0)
          put(result.data + i * result.row + j * kLanes, sums[i][j]);
      }
    }
  };
  if (result.add) {
    each_whole([](float* to, Vec sum) { add_to(Whole{}, to, sum); });
  } else {
    each_whole([](float* to, Vec sum) { Whole::store(to, sum); });
  }
  if (tail == 0) return;
  Vec ends[Rows];
  FNN_UNROLL
  for (int i = 0; i < Rows; ++i) ends[i] = sums[i][Vectors - 1];
  result.data += (Vectors - 1) * kLanes;
  write_ends(ends, Rows, Part(tail), result);
}

// One tile of `panel`, from the row `first` on.
template <int Rows, int Vectors, class Left>
FNN_INLINE void tile(Left left, const Panel& panel, Index first) {
  if (panel.wanted != nullptr) {
    // This is about as much as memory delivers in the time of the tile.
    for (Index k = 0; k < std::min<Index>(panel.depth, 64); k += 16) {
      for (Lookahead& array : *panel.wanted) array.fetch();
    }
  }
  const float *rows[Rows], *right = panel.right;
  Vec sums[Rows][Vectors];
  FNN_UNROLL
  for (int i = 0; i < Rows; ++i) {
    rows[i] = left.data + row_of(left, first + i);
    FNN_UNROLL
    for (int j = 0; j < Vectors; ++j) sums[i][j] = Vec{};
  }
  FNN_UNROLL_TWICE
  for (Index k = 0; k < panel.depth; ++k) {
    Vec columns[Vectors];
    FNN_UNROLL
    for (int j = 0; j < Vectors; ++j) columns[j] = Whole::load(right + j * kLanes);
    FNN_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec factor = splat(rows[i][column_of(left, k)]);
      FNN_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] += factor * columns[j];
    }
    right += panel.right_row;
  }
  const Result result = panel.result;
  write(sums, panel.columns & (kLanes - 1),
        {result.data + first * result.row, result.row, result.add});
}

template <int Rows, int Vectors, class Left>
void tiles(const Left& given_left, const Panel& given_panel, Range rows) {
  const Left left = given_left;  // which no store can alias
  const Panel panel = given_panel;
  for (Index row = rows.first; row < rows.last; row += Rows) tile<Rows, Vectors>(left, panel, row);
}

template <int Vectors, class Left, int... Less>
FNN_INLINE void all_rows(const Left& left, const Panel& panel, Index rows,
                         std::integer_sequence<int, Less...>) {
  static constexpr std::array kTiles = {&tiles<Less + 1, Vectors, Left>...};
  constexpr Index kMost = sizeof...(Less);
  // A short tile waits on its own sums, so the last two share their rows evenly.
  const Index whole = rows % kMost == 0 ? rows : std::max<Index>(rows / kMost - 1, 0) * kMost;
  if (whole > 0) kTiles[kMost - 1](left, panel, {0, whole});
  const Index middle = rows - whole > kMost ? (whole + rows) / 2 : whole;
  if (middle > whole) kTiles[middle - whole - 1](left, panel, {whole, middle});
  if (rows > middle) kTiles[rows - middle - 1](left, panel, {middle, rows});
}

template <int Vectors, class Left>
FNN_INLINE void one_panel(const Left& left, const Panel& panel, Index rows) {
  if constexpr (Vectors > 1) {
    if (panel.columns <= (Vectors - 1) * kLanes) return one_panel<Vectors - 1>(left, panel, rows);
  }
  constexpr int kRows = std::min<int>(8, kRegisters * 3 / 4 / Vectors);
  all_rows<Vectors>(left, panel, rows, std::make_integer_sequence<int, kRows>());
}

template <class Left>
FNN_INLINE void all_panels(Extent extent, Left left, Right right, Result result, Wanted* wanted) {
  const Index step = extent.depth <= kMaxDepth
                         ? extent.depth
                         : ceil_div(extent.depth, ceil_div(extent.depth, kMaxDepth));
  for (Index top = 0; top < extent.depth; top += step) {
    for (Index first = 0; first < extent.columns; first += panel_width(extent.columns - first)) {
      const Index width = panel_width(extent.columns - first);
      const bool packed = right.row == 0;
      const Index right_row = packed ? width : right.row;
      const Panel panel{right.data + (packed ? first * extent.depth : first) + top * right_row,
                        right_row,
                        std::min(step, extent.depth - top),
                        std::min(width, extent.columns - first),
                        {result.data + first, result.row, result.add || top > 0},
                        wanted};
      one_panel<kRegisters == 16 ? 3 : 4>(from_column(left, top), panel, extent.rows);
    }
  }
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

void multiply(Extent extent, Strided left, Right right, Result result, Wanted* wanted) {
  all_panels(extent, left, right, result, wanted);
}

void multiply(Extent extent, Indexed left, Right right, Result result, Wanted* wanted) {
  all_panels(extent, left, right, result, wanted);
}

}  // namespace fnn
