// Each window is a row of (cells, inputs) columns. Blocks of those rows are made as they are used.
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
    for (const Axis& axis : windows_.axes) {
      padded_ |= axis.before > 0 || axis.start(axis.output - 1) + axis.span() > axis.size;
    }
  }

  // The distance between unfolded rows.
  Index row() const { return row_; }

  // The zeros that a run writes past its end fall on padding, or on a run that comes later.
  void gather(const float* x, Range rows, float* unfolded) const {
    if (padded_) std::fill_n(unfolded, rows.size() * row_, 0.0F);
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

  // Calls `visit(place in the rows, place in the input, lanes)` for each vector within `pixels`.
  template <class Visit>
  FNN_INLINE void each_run(Range rows, Range pixels, const Visit& visit) const {
    const auto [depth, height, width] = windows_.axes;
    const Index step = width.stride * channels_, row = row_;
    for (Index first = rows.first; first < rows.last;) {
      const Index line = first / width.output, left = first % width.output;
      const Index count = std::min(width.output - left, rows.last - first);
      const Index plane = line / height.output, example = plane / depth.output;
      const Index front = depth.start(plane % depth.output);
      const Index top = height.start(line % height.output);
      for (const Run run : runs_) {
        const Index d = front + run.depth, h = top + run.height;
        if (d < 0 || d >= depth.size || h < 0 || h >= height.size) continue;
        const Index origin = ((example * depth.size + d) * height.size + h) * width.size;
        const Index low = std::max(origin, pixels.first) * channels_;
        const Index high = std::min(origin + width.size, pixels.last) * channels_;
        Index place = (origin + width.start(left)) * channels_ + run.offset;
        Index at = (first - rows.first) * row + run.column;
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
      first += count;
    }
  }

  Windows windows_;
  Index channels_, row_;
  std::vector<Run> runs_;
  bool padded_ = false;
};

// Whether the input is its own unfolding.
bool is_pointwise(const Convolution& conv) {
  return std::all_of(conv.windows.axes.begin(), conv.windows.axes.end(), [](const Axis& axis) {
    return axis.window == 1 && axis.stride == 1 && axis.before == 0 && axis.size == axis.output;
  });
}

Range all_columns(const Convolution& conv) { return {0, conv.windows.cells() * conv.inputs}; }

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
      in_pieces(rows, kRows, 12, [&](Range block) {
        Strided left{unfolded.data(), unfolding.row(), 1};
        if (is_pointwise(conv)) {
          const Index channel = group * conv.inputs + columns.first;
          left = {x + block.first * conv.channels() + channel, conv.channels(), 1};
        } else {
          unfolding.gather(x, block, unfolded.data());
        }
        multiply({block.size(), columns.size(), outputs.size()}, left,
                 Right::packed(weights.data()),
                 {y + block.first * conv.width() + first, conv.width(), columns.first > 0});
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
          if (is_pointwise(conv)) {
            float* to = dx + block.first * channels + group * conv.inputs + columns.first;
            multiply({block.size(), conv.outputs, columns.size()}, left, right, {to, channels});
          } else {
            multiply({block.size(), conv.outputs, padded(columns.size())}, left, right,
                     {unfolded.data(), unfolding.row()});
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
    in_pieces(rows, kDepth, 1, [&](Range block) {
      unfolding.gather(x, block, unfolded.data());
      pack({dy + block.first * conv.width() + first, conv.width(), 1}, block.size(), outputs.size(),
           right.data());
      multiply({columns.size(), block.size(), padded(outputs.size())},
               {unfolded.data(), 1, unfolding.row()}, Right::packed(right.data()),
               {total.data(), row, block.first > rows.first});
    });
    for (Index i = 0; i < columns.size(); ++i) {
      float* to = sums.part(part) + (columns.first + i) * conv.width() + first;
      std::copy_n(total.data() + i * row, outputs.size(), to);
    }
  });
  sums.finish(threads);
}

}  // namespace fnn::unfolded
