// Each window is a row of (cells, inputs) columns. Blocks of those rows are made as they are used,
// or, without padding, are multiplied where they lie.
#include <numeric>
#include <vector>

#include "convolution/forms.h"
#include "convolution/shares.h"
#include "product.h"

namespace fnn::unfolded {
namespace {

// The most rows and columns that are unfolded at once, and the most outputs that share them.
constexpr Index kRows = 48, kColumns = 288, kOutputs = 192;
// The rows over which packing a block of weights is spread.
constexpr Index kTaskRows = 384;
// Rows that are at most so many floats apart can be multiplied where they lie.
constexpr Index kClose = 64;

bool is_padded(const Windows& windows) {
  return std::any_of(windows.axes.begin(), windows.axes.end(), [](const Axis& axis) {
    return axis.before > 0 || axis.sticks_out(axis.start(axis.output - 1));
  });
}

// Where some columns of the unfolded rows lie in the input.
class Unfolding {
 public:
  Unfolding(const Convolution& conv, Index group, Range columns)
      : windows_(conv.windows), channels_(conv.channels()), row_(spaced(columns.size() + kLanes)) {
    const auto& [depth, height, width] = windows_.axes;
    const bool dense = conv.groups == 1 && width.dilation == 1;
    const Index longest = dense ? width.window * conv.inputs : conv.inputs;
    for (Index column = columns.first; column < columns.last;) {
      const Index cell = column / conv.inputs, line = cell / width.window;
      const Index length = std::min(longest - column % longest, columns.last - column);
      const Index channel = group * conv.inputs + column % conv.inputs;
      runs_.push_back({column - columns.first, length, line / height.window * depth.dilation,
                       line % height.window * height.dilation,
                       cell % width.window * width.dilation * channels_ + channel});
      column += length;
    }
  }

  // Without padding, row i and column j of the unfolding are at `x + corners[i] + offsets[j]`.
  void find_corners(Range rows, Index* corners) const {
    const Axis depth = windows_.axes[0], height = windows_.axes[1], width = windows_.axes[2];
    each_line(rows, [&](Range some, Corner corner) {
      const Index line = (corner.example * depth.size + corner.front) * height.size + corner.top;
      Index place = (line * width.size + corner.left) * channels_;
      for (Index i = 0; i < some.size(); ++i, place += width.stride * channels_) *corners++ = place;
    });
  }

  void find_offsets(Index* offsets) const {
    const auto [depth, height, width] = windows_.axes;
    for (const Run run : runs_) {
      const Index line = run.depth * height.size + run.height;
      std::iota(offsets + run.column, offsets + run.column + run.length,
                line * width.size * channels_ + run.offset);
    }
  }

  // The distance between unfolded rows.
  Index row() const { return row_; }

  // The zeros that a run writes past its end fall on padding, or on a run that comes later.
  void gather(const float* x, Range rows, float* unfolded) const {
    clear_padded(rows, unfolded);
    each_run(rows, {0, windows_.batch * windows_.pixels()},
             [=](Index at, Index source, auto lanes) {
               Whole::store(unfolded + at, lanes.load(x + source));
             });
  }

  void scatter(const float* unfolded, Range rows, Range pixels, float* dx) const {
    each_run(rows, pixels, [=](Index at, Index target, auto lanes) {
      add_to(lanes, dx + target, Whole::load(unfolded + at));
    });
  }

 private:
  // Columns that are neighbours in the input too, and their distance from the window's corner.
  struct Run {
    Index column, length, depth, height, offset;
  };

  // Where a window starts.
  struct Corner {
    Index example, front, top, left;
  };

  // Calls `visit(some rows, the first one's corner)` for each line of outputs.
  template <class Visit>
  FNN_INLINE void each_line(Range rows, const Visit& visit) const {
    const auto [depth, height, width] = windows_.axes;
    const Index line = rows.first / width.output, plane = line / height.output;
    Index example = plane / depth.output, d = plane % depth.output, h = line % height.output;
    for (Index first = rows.first, w = rows.first % width.output; first < rows.last; w = 0) {
      const Range some{first, std::min(first + width.output - w, rows.last)};
      visit(some, Corner{example, depth.start(d), height.start(h), width.start(w)});
      first = some.last;
      if (++h == height.output) h = 0, ++d;
      if (d == depth.output) d = 0, ++example;
    }
  }

  // Zeroes the rows whose windows reach outside the input.
  void clear_padded(Range rows, float* unfolded) const {
    const Axis depth = windows_.axes[0], height = windows_.axes[1], width = windows_.axes[2];
    each_line(rows, [&](Range some, Corner corner) {
      const bool whole_line = depth.sticks_out(corner.front) || height.sticks_out(corner.top);
      for (Index i = 0; i < some.size(); ++i, unfolded += row_) {
        if (whole_line || width.sticks_out(corner.left + i * width.stride)) {
          std::fill_n(unfolded, row_, 0.0F);
        }
      }
    });
  }

  // Calls `visit(place in the rows, place in the input, lanes)` for each vector within `pixels`.
  template <class Visit>
  FNN_INLINE void each_run(Range rows, Range pixels, const Visit& visit) const {
    const Axis depth = windows_.axes[0], height = windows_.axes[1], width = windows_.axes[2];
    const Index step = width.stride * channels_, row = row_;
    each_line(rows, [=](Range some, Corner corner) FNN_INLINED {
      const Index count = some.size();
      for (const Run run : runs_) {
        const Index d = corner.front + run.depth, h = corner.top + run.height;
        if (d < 0 || d >= depth.size || h < 0 || h >= height.size) continue;
        const Index origin = ((corner.example * depth.size + d) * height.size + h) * width.size;
        const Index low = std::max(origin, pixels.first) * channels_;
        const Index high = std::min(origin + width.size, pixels.last) * channels_;
        Index place = (origin + corner.left) * channels_ + run.offset;
        Index at = (some.first - rows.first) * row + run.column;
        for (Index i = 0; i < count;) {
          const Index begin = std::max(place, low), end = std::min(place + run.length, high);
          // Short runs are taken together, as far as they are whole.
          const bool together = run.length < 2 * kLanes && end - begin == run.length;
          const Index alike = together ? std::min(count - i, (high - end) / step + 1) : 1;
          each_vector(std::max<Index>(end - begin, 0), [&](Index c, auto lanes) {
            for (Index j = 0; j < alike; ++j) {
              visit(at + begin - place + j * row + c, begin + j * step + c, lanes);
            }
          });
          i += alike, place += alike * step, at += alike * row;
        }
      }
    });
  }

  Windows windows_;
  Index channels_, row_;
  std::vector<Run> runs_;
};

// Whether the input is its own unfolding.
bool is_pointwise(const Convolution& conv) {
  return std::all_of(conv.windows.axes.begin(), conv.windows.axes.end(), [](const Axis& axis) {
    return axis.window == 1 && axis.stride == 1 && axis.before == 0 && axis.size == axis.output;
  });
}

// The inputs and the outputs of some rows, with the lines of one window to spare.
Lookahead pixels_of(const Convolution& conv, const float* x, Range rows) {
  const auto& [depth, height, width] = conv.windows.axes;
  const Index spare = (height.span() - 1) * width.output;
  return {x, conv.input_size(), {rows.first + spare, rows.last + spare}, conv.rows()};
}

Lookahead outputs_of(const Convolution& conv, const float* y, Range rows) {
  return {y, conv.output_size(), rows, conv.rows()};
}

Range all_columns(const Convolution& conv) { return {0, conv.windows.cells() * conv.inputs}; }

// Then a task goes through whole rows of both arrays, and would spend much of its time on memory.
bool is_narrow(const Convolution& conv) {
  return conv.groups == 1 && all_columns(conv).size() <= kColumns && conv.outputs <= kOutputs;
}

}  // namespace

void convolve(const Threads& threads, const Convolution& conv, const float* x, const float* w,
              float* y) {
  // No sum is cut here, so the tasks can follow the number of threads.
  Index row_parts = ceil_div(conv.rows(), kTaskRows), parts = ceil_div(conv.outputs, kOutputs);
  const Index few = ceil_div(4 * threads.count(), row_parts * conv.groups);
  if (threads.count() > 1 && parts < few) {
    parts = std::min(round_up(few, threads.count()), ceil_div(conv.outputs, 64));
    if (parts % threads.count() != 0) row_parts = round_up(row_parts, threads.count());
  }
  threads.each(row_parts * conv.groups * parts, [&](Index task) {
    const Range rows = Range{0, conv.rows()}.part(task / parts / conv.groups, row_parts, 12);
    const Range outputs = Range{0, conv.outputs}.part(task % parts, parts, 16);
    const Index group = task / parts % conv.groups, first = group * conv.outputs + outputs.first;
    if (rows.size() <= 0) return;
    in_pieces(all_columns(conv), kColumns, 16, [&](Range columns) {
      const Unfolding unfolding(conv, group, columns);
      const Scratch weights(columns.size() * padded(outputs.size()));
      const Scratch unfolded(kRows * unfolding.row());
      pack({w + columns.first * conv.width() + first, conv.width(), 1}, columns.size(),
           outputs.size(), weights.data());
      std::array<Index, kRows> corners{};
      std::array<Index, kColumns> offsets{};
      unfolding.find_offsets(offsets.data());
      in_pieces(rows, kRows, 12, [&](Range block) {
        Wanted wanted{pixels_of(conv, x, block.after()), outputs_of(conv, y, block.after())};
        const auto times_weights = [&](auto left) {
          multiply({block.size(), columns.size(), outputs.size()}, left,
                   Right::packed(weights.data()),
                   {y + block.first * conv.width() + first, conv.width(), columns.first > 0},
                   is_narrow(conv) ? &wanted : nullptr);
        };
        if (is_padded(conv.windows)) {
          unfolding.gather(x, block, unfolded.data());
          times_weights(Strided{unfolded.data(), unfolding.row(), 1});
        } else {
          unfolding.find_corners(block, corners.data());
          times_weights(Indexed{x, corners.data(), offsets.data()});
        }
      });
    });
  });
}

void input_gradient(const Threads& threads, const Convolution& conv, const float* dy,
                    const float* w, float* dx) {
  const Shares shares(conv.windows, kTaskRows / 2);
  const Index most = std::clamp<Index>(kColumns * kOutputs / conv.outputs / 16 * 16, 64, kColumns);
  threads.each(shares.count(), [&](Index task) {
    const Share share = shares[task];
    const Index channels = conv.channels();
    if (!is_pointwise(conv)) {
      std::fill(dx + share.pixels.first * channels, dx + share.pixels.last * channels, 0.0F);
    }
    for (Index group = 0; group < conv.groups; ++group) {
      const Index first = group * conv.outputs;
      in_pieces(all_columns(conv), most, 16, [&](Range columns) {
        const Unfolding unfolding(conv, group, columns);
        const Scratch weights(conv.outputs * padded(columns.size()));
        const Scratch unfolded(kRows * unfolding.row());
        pack({w + columns.first * conv.width() + first, 1, conv.width()}, conv.outputs,
             columns.size(), weights.data());
        in_pieces(share.positions, kRows, 12, [&](Range block) {
          const Strided left{dy + block.first * conv.width() + first, conv.width(), 1};
          const Right right = Right::packed(weights.data());
          Wanted next{pixels_of(conv, dx, block.after()), outputs_of(conv, dy, block.after())};
          Wanted* wanted = is_narrow(conv) ? &next : nullptr;
          if (is_pointwise(conv)) {
            float* to = dx + block.first * channels + group * conv.inputs + columns.first;
            multiply({block.size(), conv.outputs, columns.size()}, left, right, {to, channels},
                     wanted);
          } else {
            multiply({block.size(), conv.outputs, padded(columns.size())}, left, right,
                     {unfolded.data(), unfolding.row()}, wanted);
            unfolding.scatter(unfolded.data(), block, share.pixels, dx);
          }
        });
      });
    }
  });
}

void weight_gradient(const Threads& threads, const Convolution& conv, const float* x,
                     const float* dy, float* dw) {
  constexpr Index kDepth = 2 * kRows;
  const Index down = ceil_div(all_columns(conv).size(), kColumns);
  const Index across = ceil_div(conv.outputs, kOutputs), blocks = conv.groups * down * across;
  const Index parts =
      std::clamp<Index>(conv.rows() / (4 * kTaskRows) * 2, 1, ceil_div(kMaxParts, blocks));
  const PartialSums sums(dw, conv.weights(), parts);
  threads.each(parts * blocks, [&](Index task) {
    const Index part = task / blocks, group = task % blocks / (down * across);
    const Range columns = all_columns(conv).part(task / across % down, down, 12);
    const Range outputs = Range{0, conv.outputs}.part(task % across, across, 16);
    const Range rows = Range{0, conv.rows()}.part(part, parts);
    const Index first = group * conv.outputs + outputs.first;
    const Unfolding unfolding(conv, group, columns);
    const Scratch unfolded(kDepth * unfolding.row()), right(kDepth * padded(outputs.size()));
    const Index row = spaced(outputs.size());
    const Scratch total(columns.size() * row);
    std::array<Index, kDepth> corners{};
    std::array<Index, kColumns> offsets{};
    unfolding.find_offsets(offsets.data());
    const auto add_block = [&](Range block, bool add) {
      Right given{dy + block.first * conv.width() + first, conv.width()};
      // Rows that are far apart would evict each other, and the last cannot be read past its end.
      if (conv.width() > kClose || block.last * conv.width() + kLanes > conv.output_size()) {
        pack({given.data, given.row, 1}, block.size(), outputs.size(), right.data());
        given = Right::packed(right.data());
      }
      Wanted wanted{pixels_of(conv, x, block.after()), outputs_of(conv, dy, block.after())};
      const auto times_given = [&](auto left) {
        multiply({columns.size(), block.size(), padded(outputs.size())}, left, given,
                 {total.data(), row, add}, is_narrow(conv) ? &wanted : nullptr);
      };
      if (is_padded(conv.windows) || conv.channels() * conv.windows.axes[2].stride > kClose) {
        unfolding.gather(x, block, unfolded.data());
        times_given(Strided{unfolded.data(), 1, unfolding.row()});
      } else {
        unfolding.find_corners(block, corners.data());
        times_given(Indexed{x, offsets.data(), corners.data()});
      }
    };
    // A long running sum loses precision, so it starts again now and then.
    in_pieces(rows, 64 * kDepth, 1, [&](Range some) {
      in_pieces(some, kDepth, 1, [&](Range block) { add_block(block, block.first > some.first); });
      for (Index i = 0; i < columns.size(); ++i) {
        float* to = sums.part(part) + (columns.first + i) * conv.width() + first;
        each_vector(outputs.size(), [&](Index c, auto lanes) {
          const Vec earlier = some.first > rows.first ? lanes.load(to + c) : Vec{};
          lanes.store(to + c, earlier + Whole::load(total.data() + i * row + c));
        });
      }
    });
  });
  sums.finish(threads);
}

}  // namespace fnn::unfolded
