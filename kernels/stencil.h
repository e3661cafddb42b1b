// Walking the windows of an operation that treats each channel alone.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"
#include "vector.h"

namespace fnn {

// A cell of the window, and the pixel that it reads.
struct Tap {
  Index cell, source;
};

// Evenly spaced pixels of one line, whose windows have the same cells inside the image.
struct Stretch {
  Index target, count, target_step, source_step;
  const std::vector<Tap>* taps;  // of the first pixel, in the order of their cells
};

// Forwards, outputs are the targets and inputs the sources. Backwards, they trade places.
class Stencil {
 public:
  Stencil(const Windows& windows, bool backwards) : windows_(windows), backwards_(backwards) {
    const Axis& width = windows.axes[2];
    const Index step = target_step();
    std::vector<Tap> taps, previous;
    for (Index phase = 0; phase < std::min(step, targets(width)); ++phase) {
      for (Index target = phase; target < targets(width); target += step) {
        along(width, target, taps);
        const bool alike = target > phase && taps.size() == previous.size() &&
                           (taps.empty() || taps[0].cell == previous[0].cell);
        if (!alike || spans_.back().count == kLongest) spans_.push_back({target, 0});
        ++spans_.back().count;
        taps.swap(previous);
      }
    }
  }

  // The stretches of one example.
  Index stretches() const {
    return targets(windows_.axes[0]) * targets(windows_.axes[1]) * spans();
  }

  // Calls `visit` on some of the stretches, which count through the whole batch.
  template <class Visit>
  void each(Range some, const Visit& visit) const {
    const auto& [depth, height, width] = windows_.axes;
    std::vector<Tap> deep, high, wide, taps;
    for (Index i = some.first; i < some.last; ++i) {
      const Index line = i / spans(), plane = line / targets(height);
      const Index example = plane / targets(depth);
      const Span span = spans_[i % spans()];
      along(depth, plane % targets(depth), deep);
      along(height, line % targets(height), high);
      along(width, span.first, wide);
      taps.clear();
      for (const Tap d : deep) {
        for (const Tap h : high) {
          const Index cell = (d.cell * height.window + h.cell) * width.window;
          const Index row = (example * sources(depth) + d.source) * sources(height) + h.source;
          for (const Tap w : wide) taps.push_back({cell + w.cell, row * sources(width) + w.source});
        }
      }
      visit(Stretch{line * targets(width) + span.first, span.count, target_step(),
                    backwards_ ? 1 : width.stride, &taps});
    }
  }

  // Writes to each target the fold of its taps: `Fold::kStart`, joined by `Fold::join(a, b)` with
  // each `fold.term(source's vector, cell, channel, lanes)`.
  template <class Fold>
  void fold(const Threads& threads, Index channels, const float* from, float* to,
            const Fold& fold) const {
    const Index all = windows_.batch * stretches(), tasks = std::min(all, 16 * threads.count());
    threads.each(tasks, [&](Index task) {
      each(Range{0, all}.part(task, tasks), [&](const Stretch& stretch) {
        if (!stretch.taps->empty()) {  // the line that no earlier stretch has read
          const Tap newest = backwards_ ? stretch.taps->front() : stretch.taps->back();
          prefetch(from + newest.source * channels,
                   (stretch.count - 1) * stretch.source_step * channels);
        }
        fold_pixels<8>(stretch, 0, channels, from, to, fold);
      });
    });
  }

 private:
  static constexpr Index kLongest = 128;
  // More taps are folded in pieces, since a long running sum loses precision.
  static constexpr Index kMaxTaps = 64;

  struct Span {
    Index first, count;
  };

  Index targets(const Axis& axis) const { return backwards_ ? axis.size : axis.output; }
  Index sources(const Axis& axis) const { return backwards_ ? axis.output : axis.size; }
  Index spans() const { return static_cast<Index>(spans_.size()); }
  Index target_step() const { return backwards_ ? windows_.axes[2].stride : 1; }

  FNN_INLINE void along(const Axis& axis, Index target, std::vector<Tap>& taps) const {
    taps.clear();
    for (Index cell = 0; cell < axis.window; ++cell) {
      Index source = axis.start(target) + cell * axis.dilation;
      if (backwards_) {
        source = target + axis.before - cell * axis.dilation;
        if (axis.stride > 1) source = source % axis.stride == 0 ? source / axis.stride : -1;
      }
      if (source >= 0 && source < sources(axis)) taps.push_back({cell, source});
    }
  }

  // `Count` pixels at a time from `first` on, and then the rest in halves of that.
  template <int Count, class Fold>
  static void fold_pixels(const Stretch& stretch, Index first, Index channels, const float* from,
                          float* to, const Fold fold) {
    const Index from_step = stretch.source_step * channels,
                to_step = stretch.target_step * channels;
    const Tap* taps = stretch.taps->data();
    const auto count = static_cast<Index>(stretch.taps->size());
    for (; first + Count <= stretch.count; first += Count) {
      float* target = to + stretch.target * channels + first * to_step;
      for (Index done = 0; done == 0 || done < count; done += kMaxTaps) {
        each_vector(channels, [=](Index c, auto lanes) {
          Vec results[Count];
          FNN_UNROLL
          for (int i = 0; i < Count; ++i) results[i] = splat(Fold::kStart);
          for (Index t = done; t < std::min(count, done + kMaxTaps); ++t) {
            const float* source = from + taps[t].source * channels + first * from_step + c;
            FNN_UNROLL
            for (int i = 0; i < Count; ++i) {
              const Vec value = lanes.load(source + i * from_step);
              results[i] = Fold::join(results[i], fold.term(value, taps[t].cell, c, lanes));
            }
          }
          FNN_UNROLL
          for (int i = 0; i < Count; ++i) {
            float* place = target + i * to_step + c;
            lanes.store(place, done == 0 ? results[i] : Fold::join(lanes.load(place), results[i]));
          }
        });
      }
    }
    if constexpr (Count > 1) fold_pixels<Count / 2>(stretch, first, channels, from, to, fold);
  }

  Windows windows_;
  bool backwards_;
  std::vector<Span> spans_;
};

}  // namespace fnn
