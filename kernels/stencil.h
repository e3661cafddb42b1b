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

// Folds the taps of a stretch in registers.
template <class Fold>
class Folding {
 public:
  Folding(const Stretch& stretch, Index channels, const float* from, float* to, Fold fold)
      : taps_(stretch.taps->data()),
        count_(static_cast<Index>(stretch.taps->size())),
        pixels_(stretch.count),
        channels_(channels),
        from_step_(stretch.source_step * channels),
        to_step_(stretch.target_step * channels),
        from_(from),
        to_(to + stretch.target * channels),
        fold_(fold) {}

  // `Pixels` at a time from `first` on, and then the rest in halves of that.
  template <int Pixels>
  FNN_INLINE void from_pixel(Index first) const {
    for (; first + Pixels <= pixels_; first += Pixels) {
      each_bundle<std::min(8 / Pixels, 4)>(
          channels_, [&](Index c, auto vectors, auto lanes)
                         FNN_INLINED { tile<Pixels, vectors>(first, c, lanes); });
    }
    if constexpr (Pixels > 1) from_pixel<Pixels / 2>(first);
  }

 private:
  // More taps are folded in pieces, since a long running sum loses precision.
  static constexpr Index kMaxTaps = 64;

  template <int Pixels, int Vectors, class Lanes>
  FNN_INLINE void tile(Index first, Index c, Lanes lanes) const {
    const float* corner = from_ + first * from_step_ + c;
    float* target = to_ + first * to_step_ + c;
    const Index newest = count_ == 0 ? 0 : std::max(taps_[0].source, taps_[count_ - 1].source);
    for (Index done = 0; done == 0 || done < count_; done += kMaxTaps) {
      Vec results[Pixels * Vectors];
      FNN_UNROLL
      for (int i = 0; i < Pixels * Vectors; ++i) results[i] = splat(Fold::kStart);
      for (Index t = done; t < std::min(count_, done + kMaxTaps); ++t) {
        const float* source = corner + taps_[t].source * channels_;
        FNN_UNROLL
        for (int i = 0; i < Pixels * Vectors; ++i) {
          const Index pixel = i % Pixels, offset = i / Pixels * kLanes;
          const Vec value = lanes.load(source + pixel * from_step_ + offset);
          results[i] = Fold::join(results[i], fold_.term(value, taps_[t].cell, c + offset, lanes));
        }
      }
      FNN_UNROLL
      for (int i = 0; i < Pixels * Vectors; ++i) {
        const Index pixel = i % Pixels, offset = i / Pixels * kLanes;
        float* place = target + pixel * to_step_ + offset;
        if (offset % 16 == 0) {
          prefetch_beyond(place);
          prefetch_beyond(corner + newest * channels_ + pixel * from_step_ + offset);
        }
        lanes.store(place, done == 0 ? results[i] : Fold::join(lanes.load(place), results[i]));
      }
    }
  }

  const Tap* taps_;
  Index count_, pixels_, channels_, from_step_, to_step_;
  const float* from_;
  float* to_;
  Fold fold_;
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
        if (!alike || spans_.back().count == kLongest) {
          spans_.push_back({target, 0, taps.size(), taps.empty() ? Tap{} : taps[0]});
        }
        if (taps.size() > 1) gap_ = {taps[1].cell - taps[0].cell, taps[1].source - taps[0].source};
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
    std::vector<Tap> deep, high, taps;
    for (Index line = some.first / spans(); line * spans() < some.last; ++line) {
      const Index plane = line / targets(height), example = plane / targets(depth);
      along(depth, plane % targets(depth), deep);
      along(height, line % targets(height), high);
      const Index last = std::min(some.last - line * spans(), spans());
      for (Index i = std::max<Index>(some.first - line * spans(), 0); i < last; ++i) {
        const Span span = spans_[i];
        taps.resize(deep.size() * high.size() * span.taps);
        Tap* tap = taps.data();
        for (const Tap d : deep) {
          for (const Tap h : high) {
            const Index row = (example * sources(depth) + d.source) * sources(height) + h.source;
            Tap next{(d.cell * height.window + h.cell) * width.window + span.tap.cell,
                     row * sources(width) + span.tap.source};
            for (std::size_t j = 0; j < span.taps; ++j, ++tap) {
              *tap = next;
              next.cell += gap_.cell, next.source += gap_.source;
            }
          }
        }
        visit(Stretch{line * targets(width) + span.first, span.count, target_step(),
                      backwards_ ? 1 : width.stride, &taps});
      }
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
        const Folding<Fold> folding(stretch, channels, from, to, fold);
        if (channels < 4 * kLanes) {
          folding.template from_pixel<4>(0);
        } else {
          folding.template from_pixel<2>(0);
        }
      });
    });
  }

 private:
  static constexpr Index kLongest = 128;

  struct Span {
    Index first, count;
    std::size_t taps;
    Tap tap;  // the first of those along the line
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

  Windows windows_;
  bool backwards_;
  std::vector<Span> spans_;
  Tap gap_{};  // between the taps along a line
};

}  // namespace fnn
