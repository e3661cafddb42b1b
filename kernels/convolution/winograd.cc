// Winograd's minimal filtering, a block of tiles at a time so that their terms stay in cache.
#include "convolution/forms.h"
#include "convolution/shares.h"
#include "convolution/transforms.h"
#include "product.h"

namespace fnn::winograd {
namespace {

// The most floats of transformed weights that are held at once.
constexpr Index kMaxWeights = Index{5} << 19;
// A task of the weight's gradient sums the terms of at most so many inputs and outputs.
constexpr Index kMaxSide = 128;

// Tiles of `kTile` pixels a side, each of which gives `Side` outputs a side.
template <int Side>
class Tiling {
 public:
  static constexpr int kWindow = kTile + 1 - Side;

  explicit Tiling(const Convolution& conv) : conv_(conv), tiles_(conv.windows) {
    for (Axis* axis : {&tiles_.axes[1], &tiles_.axes[2]}) {
      *axis = {axis->size, ceil_div(axis->output, Side), kTile, Side, 1, axis->before};
    }
  }

  const Windows& tiles() const { return tiles_; }
  Index count() const { return tiles_.batch * tiles_.positions(); }
  // Many tiles repay the start of a narrow product, and the fetching of a wide one's weights.
  // Between the two, it matters more that the terms stay in the second cache.
  Index block() const {
    const Index pairs = conv_.inputs * conv_.outputs;
    return 2048 < pairs && pairs <= 4096 ? 24 : 48;
  }

  // Calls `visit(i, pixels, outputs)` with both patches of each of some tiles.
  template <class Visit>
  void each(Range some, const Visit& visit) const {
    const Axis &height = conv_.windows.axes[1], &width = conv_.windows.axes[2];
    const Index down = tiles_.axes[1].output, across = tiles_.axes[2].output;
    Index example = some.first / across / down, top = some.first / across % down * Side;
    Index left = some.first % across * Side;
    for (Index i = 0; i < some.size(); ++i) {
      visit(i,
            patch<kTile>(example, {height.start(top), height.size}, {width.start(left), width.size},
                         conv_.inputs),
            patch<Side>(example, {top, height.output}, {left, width.output}, conv_.outputs));
      left += Side;
      if (left >= width.output) left = 0, top += Side;
      if (top >= height.output) top = 0, ++example;
    }
  }

  // The pixels and the outputs of some tiles, with a row of tiles to spare.
  Lookahead pixels(const float* x, Range some) const {
    return {x, conv_.input_size(), ahead(some), count()};
  }
  Lookahead outputs(const float* y, Range some) const {
    return {y, conv_.output_size(), ahead(some), count()};
  }

  // The outputs whose windows hold anything but zeros. The others must not get rounding noise.
  Pixels reached_outputs(const float* x, Patch pixels) const {
    constexpr Pixels kInEveryWindow = square(2, 2) << (2 * 8 + 2);
    if (filled<2, 3>(x, pixels, conv_.inputs, 1) == kInEveryWindow) return square(Side, Side);
    return spread(filled<0, kTile - 1>(x, pixels, conv_.inputs, 1), std::divides<>());
  }

  // The pixels in the window of an output whose gradient is anything but zeros.
  Pixels reached_pixels(const float* dy, Patch outputs) const {
    const Pixels corners = spread(filled<0, Side - 1>(dy, outputs, conv_.outputs, Side - 1),  //
                                  std::multiplies<>());
    if (corners == square(kTile, kTile)) return corners;
    return spread(filled<0, Side - 1>(dy, outputs, conv_.outputs, 1), std::multiplies<>());
  }

 private:
  struct Place {
    Index start, size;
  };

  Range ahead(Range some) const {
    return {some.first + tiles_.axes[2].output, some.last + tiles_.axes[2].output};
  }

  template <int Extent>
  static Patch patch(Index example, Place row, Place column, Index channels) {
    const auto cut = [](Index n) { return std::clamp<Index>(n, 0, Extent); };
    const Pixels inside = square(cut(row.size - row.start), cut(column.size - column.start)) &
                          ~square(cut(-row.start), Extent) & ~square(Extent, cut(-column.start));
    const Index corner = (example * row.size + row.start) * column.size + column.start;
    return {corner * channels, column.size * channels, channels, inside};
  }

  // Which of the pixels from (First, First) to (Last, Last) are not blank.
  template <int First, int Last>
  static FNN_INLINE Pixels filled(const float* image, Patch patch, Index channels, Index step) {
    Pixels found = 0;
    for (Index i = First; i <= Last; i += step) {
      for (Index j = First; j <= Last; j += step) {
        const bool inside = (patch.inside & pixel(i, j)) != 0;
        if (inside && !is_blank(image + patch.at(i, j), channels)) found |= pixel(i, j);
      }
    }
    return found;
  }

  // The union of `pixels` moved by each cell of the window: forwards, or back by dividing.
  template <class Move>
  static FNN_INLINE Pixels spread(Pixels pixels, Move move) {
    Pixels rows = 0, all = 0;
    FNN_UNROLL
    for (int j = 0; j < kWindow; ++j) rows |= move(pixels, pixel(0, j));
    FNN_UNROLL
    for (int i = 0; i < kWindow; ++i) all |= move(rows, pixel(i, 0));
    return all;
  }

  Convolution conv_;
  Windows tiles_;
};

// A matrix for each of the terms.
struct Terms {
  float* data;
  Index row, step;

  float* at(Index term, Index i = 0) const { return data + term * step + i * row; }
};

// Memory for terms, and for their products with others.
class Room {
 public:
  Room(Index rows, Index columns, Index products = 0)
      : terms_(row(columns)),
        products_(row(products)),
        step_(spaced(rows * std::max(terms_, products_))),
        memory_((kTerms + 1) * step_) {}

  Terms terms() const { return {memory_.data() + step_, terms_, step_}; }
  // Each product takes the place of the term before its own, which is still in the first cache.
  Terms products() const { return {memory_.data(), products_, step_}; }

 private:
  static Index row(Index columns) {
    return padded(columns) + (columns > 0 && columns % 128 == 0 ? 16 : 0);
  }

  Index terms_, products_, step_;
  Scratch memory_;
};

// The packed terms of a window whose cells are matrices of (depth, columns), `cell` floats apart.
template <int Window>
void transform_weights(const Threads& threads, Strided w, Index cell, Index depth, Index columns,
                       const Terms& terms) {
  const Index pieces = ceil_div(depth, w.column == 1 ? 8 : 32);
  threads.worth(400 * depth * columns).each(pieces, [&](Index piece) {
    const Range rows = Range{0, depth}.part(piece, pieces, 8);
    const Index size = spaced(rows.size() * padded(columns));
    const Scratch cells(Index{Window} * Window * size);
    for (Index i = 0; i < Index{Window} * Window; ++i) {
      pack({w.data + i * cell + rows.first * w.row, w.row, w.column}, rows.size(), columns,
           cells.data() + i * size);
    }
    for (Index first = 0; first < columns; first += panel_width(columns - first)) {
      const Index width = panel_width(columns - first);
      const Patch window{first * rows.size(), Window * size, size, square(Window, Window)};
      to_terms<Window>(cells.data(), window, rows.size() * width,
                       terms.at(0) + first * depth + rows.first * width, terms.step);
    }
  });
}

void multiply_terms(Extent extent, const Terms& left, const Terms& weights, const Terms& result,
                    Wanted wanted) {
  extent.columns = padded(extent.columns);
  for (Index term = 0; term < kTerms; ++term) {
    multiply(extent, Strided{left.at(term), left.row, 1}, Right::packed(weights.at(term)),
             {result.at(term), result.row}, &wanted);
  }
}

Index most_columns(Index depth) {
  return std::max<Index>(kMaxWeights / kTerms / depth / 16, 1) * 16;
}

template <int Side>
void forward(const Threads& threads, const Convolution& conv, const float* x, const float* w,
             float* y) {
  const Tiling<Side> tiling(conv);
  const Index inputs = conv.inputs;
  const Index blocks = round_up(ceil_div(tiling.count(), tiling.block()), threads.count());
  in_pieces({0, conv.outputs}, most_columns(inputs), 16, [&](Range outputs) {
    const Room for_weights(inputs, outputs.size());
    const Terms weights = for_weights.terms();
    transform_weights<Tiling<Side>::kWindow>(threads, {w + outputs.first, conv.outputs, 1},
                                             inputs * conv.outputs, inputs, outputs.size(),
                                             weights);
    // Neighbouring blocks share rows of pixels, so a task takes several.
    const Index tasks = std::min(blocks, 16 * threads.count());
    threads.each(tasks, [&](Index task) {
      const Room room(tiling.block(), inputs, outputs.size());
      const Terms before = room.terms(), after = room.products();
      in_pieces(Range{0, tiling.count()}.part(task, tasks, 6), tiling.block(), 6, [&](Range tiles) {
        tiling.each(tiles, [&](Index i, Patch pixels, Patch) {
          to_terms<kTile>(x, pixels, inputs, before.at(0, i), before.step);
        });
        multiply_terms({tiles.size(), inputs, outputs.size()}, before, weights, after,
                       {tiling.pixels(x, tiles.after()), tiling.outputs(y, tiles)});
        tiling.each(tiles, [&](Index i, Patch pixels, Patch result) {
          float* to = y + outputs.first;
          from_terms<Side>(after.at(0, i), after.step, outputs.size(), result, to);
          Pixels blank = result.inside & ~tiling.reached_outputs(x, pixels);
          for (; blank != 0; blank &= blank - 1) {
            const int bit = __builtin_ctzll(blank);
            std::fill_n(to + result.at(bit / 8, bit % 8), outputs.size(), 0.0F);
          }
        });
      });
    });
  });
}

// Those of a patch's pixels that are among `owned`.
Pixels within(Patch pixels, Range owned) {
  const Index low = owned.first * pixels.column, high = owned.last * pixels.column;
  if (pixels.corner >= low && pixels.at(kTile - 1, kTile - 1) < high) return pixels.inside;
  Pixels found = 0;
  for (Index i = 0; i < kTile; ++i) {
    for (Index j = 0; j < kTile; ++j) {
      if (pixels.at(i, j) >= low && pixels.at(i, j) < high) found |= pixel(i, j);
    }
  }
  return found & pixels.inside;
}

template <int Side>
void to_input(const Threads& threads, const Convolution& conv, const float* dy, const float* w,
              float* dx) {
  const Tiling<Side> tiling(conv);
  const Shares shares(tiling.tiles(), 2 * tiling.block());
  const Index outputs = conv.outputs;
  in_pieces({0, conv.inputs}, most_columns(outputs), 16, [&](Range inputs) {
    const Room for_weights(outputs, inputs.size());
    const Terms weights = for_weights.terms();
    transform_weights<Tiling<Side>::kWindow>(threads, {w + inputs.first * outputs, 1, outputs},
                                             conv.inputs * outputs, outputs, inputs.size(),
                                             weights);
    threads.each(shares.count(), [&](Index task) {
      const Share share = shares[task];
      // Pixels are cleared just before their first use, which finds them in cache.
      Index cleared = (inputs.first == 0 ? share.pixels.first : share.pixels.last) * conv.inputs;
      const auto clear_to = [&](Index end) {
        end = std::min(end, share.pixels.last * conv.inputs);
        if (end > cleared) std::fill(dx + std::exchange(cleared, end), dx + end, 0.0F);
      };
      const Room room(tiling.block(), outputs, inputs.size());
      const Terms before = room.terms(), after = room.products();
      in_pieces(share.positions, tiling.block(), 6, [&](Range tiles) {
        tiling.each(tiles, [&](Index i, Patch, Patch given) {
          to_terms<Side>(dy, given, outputs, before.at(0, i), before.step);
        });
        multiply_terms({tiles.size(), outputs, inputs.size()}, before, weights, after,
                       {tiling.pixels(dx, tiles), tiling.outputs(dy, tiles.after())});
        tiling.each(tiles, [&](Index i, Patch pixels, Patch given) {
          const Index end = pixels.at(kTile - 1, kTile);
          if (end > cleared) clear_to(end + pixels.row);
          pixels.inside = within(pixels, share.pixels) & tiling.reached_pixels(dy, given);
          from_terms<kTile>(after.at(0, i), after.step, inputs.size(), pixels, dx + inputs.first);
        });
      });
      clear_to(share.pixels.last * conv.inputs);
    });
  });
}

template <int Side>
void to_weight(const Threads& threads, const Convolution& conv, const float* x, const float* dy,
               float* dw) {
  constexpr int kWindow = Tiling<Side>::kWindow;
  const Tiling<Side> tiling(conv);
  const Index down = ceil_div(conv.inputs, kMaxSide), across = ceil_div(conv.outputs, kMaxSide);
  const Index depth = conv.inputs * conv.outputs > 1024 ? 64 : 48, blocks = down * across;
  const Index parts = std::clamp<Index>(
      ceil_div(tiling.count(), 8 * depth) * 2, 1,
      blocks > 1 ? std::min(ceil_div(tiling.count(), 4 * depth), ceil_div(8, blocks))
                 : std::min(tiling.count(), kMaxParts));
  const PartialSums sums(dw, conv.weights(), parts);
  threads.each(parts * blocks, [&](Index task) {
    const Range inputs = Range{0, conv.inputs}.part(task / across % down, down, 16);
    const Range outputs = Range{0, conv.outputs}.part(task % across, across, 16);
    const Range all = Range{0, tiling.count()}.part(task / blocks, parts);
    const Room for_left(depth, inputs.size()), for_right(depth, outputs.size());
    const Room for_total(inputs.size(), outputs.size());
    const Terms left = for_left.terms(), right = for_right.terms(), total = for_total.terms();
    in_pieces(all, depth, 1, [&](Range tiles) {
      tiling.each(tiles, [&](Index i, Patch pixels, Patch given) {
        to_terms<kTile>(x + inputs.first, pixels, inputs.size(), left.at(0, i), left.step);
        to_terms<Side>(dy + outputs.first, given, outputs.size(), right.at(0, i), right.step);
      });
      Wanted wanted{tiling.pixels(x, tiles.after()), tiling.outputs(dy, tiles.after())};
      for (Index term = 0; term < kTerms; ++term) {
        multiply({inputs.size(), tiles.size(), padded(outputs.size())},
                 Strided{left.at(term), 1, left.row}, {right.at(term), right.row},
                 {total.at(term), total.row, tiles.first > all.first}, &wanted);
      }
    });
    const Index cell = conv.inputs * conv.outputs;
    for (Index i = 0; i < inputs.size(); ++i) {
      const Index corner = (inputs.first + i) * conv.outputs + outputs.first;
      from_terms<kWindow>(total.at(0, i), total.step, outputs.size(),
                          {corner, kWindow * cell, cell, square(kWindow, kWindow)},
                          sums.part(task / blocks));
    }
  });
  sums.finish(threads);
}

bool is_small(const Convolution& conv) { return conv.windows.axes[2].window == 3; }

}  // namespace

void convolve(const Threads& threads, const Convolution& conv, const float* x, const float* w,
              float* y) {
  (is_small(conv) ? forward<4> : forward<2>)(threads, conv, x, w, y);
}

void input_gradient(const Threads& threads, const Convolution& conv, const float* dy,
                    const float* w, float* dx) {
  (is_small(conv) ? to_input<4> : to_input<2>)(threads, conv, dy, w, dx);
}

void weight_gradient(const Threads& threads, const Convolution& conv, const float* x,
                     const float* dy, float* dw) {
  (is_small(conv) ? to_weight<4> : to_weight<2>)(threads, conv, x, dy, dw);
}

}  // namespace fnn::winograd
