#include <limits>

#include "stencil.h"

namespace fnn {
namespace {

FNN_INLINE Ints is_nan(Vec x) { return x != x; }  // NOLINT(misc-redundant-expression)

struct Maximum {
  static constexpr float kStart = -std::numeric_limits<float>::infinity();

  static FNN_INLINE Vec join(Vec top, Vec next) {
    return ((next > top) | is_nan(next)) ? next : top;
  }
  template <class Lanes>
  static FNN_INLINE Vec term(Vec x, Index /*cell*/, Index /*channel*/, Lanes /*lanes*/) {
    return x;
  }
};

// Passes the gradient of each output, for `count` of its channels, to its first maximum.
struct Routing {
  const float *x, *y, *dy;
  float* dx;
  Index channels, count;

  template <bool Add>
  void route(const Stretch& stretch) const {
    const Routing at = *this;  // which no store can alias
    const Tap *taps = stretch.taps->data(), *end = taps + stretch.taps->size();
    for (Index i = 0; i < stretch.count; ++i) {
      const Index output = (stretch.target + i) * at.channels;
      const Index shift = i * stretch.source_step * at.channels;
      const auto one_vector = [&](Index c, auto lanes) FNN_INLINED {
        const Vec top = lanes.load(at.y + output + c);
        Vec unclaimed = lanes.load(at.dy + output + c);
        for (const Tap* tap = taps; tap < end; ++tap) {
          const Index place = tap->source * at.channels + shift + c;
          prefetch_beyond(at.x + place), prefetch_beyond(at.dx + place);
          const Vec value = lanes.load(at.x + place);
          const Ints wins = (value == top) | is_nan(value);
          const Vec won = wins ? unclaimed : Vec{};
          lanes.store(at.dx + place, Add ? lanes.load(at.dx + place) + won : won);
          unclaimed = wins ? Vec{} : unclaimed;
        }
      };
      if constexpr (Add) {
        each_vector(at.count, one_vector);
      } else {
        cover(at.count, one_vector);
      }
    }
  }
};

// Whether each pixel is in exactly one window.
bool is_partition(const Windows& windows) {
  return std::all_of(windows.axes.begin(), windows.axes.end(), [](const Axis& axis) {
    return axis.stride == axis.window && axis.dilation == 1 && axis.start(axis.output) >= axis.size;
  });
}

Threads sharing(const Threads& threads, const Windows& windows, Index channels) {
  return threads.worth(8 * windows.batch * windows.positions() * windows.cells() * channels);
}

}  // namespace

void max_pool(const Threads& threads, const Windows& windows, Index channels, const float* x,
              float* y) {
  Stencil(windows, false).fold(sharing(threads, windows, channels), channels, x, y, Maximum{});
}

void max_pool_gradient(const Threads& threads, const Windows& windows, Index channels,
                       const float* x, const float* y, const float* dy, float* dx) {
  const Stencil stencil(windows, false);
  const Threads team = sharing(threads, windows, channels);
  // Windows overlap, so a task has whole examples, or some channels of one.
  const Index slices = std::min(ceil_div(team.count(), windows.batch), ceil_div(channels, 16));
  const Index groups = std::min(windows.batch, 16 * team.count());
  team.each(groups * slices, [&](Index task) {
    const Range examples = Range{0, windows.batch}.part(task / slices, groups);
    const Range slice = Range{0, channels}.part(task % slices, slices, 16);
    const Routing routing{x + slice.first,  y + slice.first, dy + slice.first,
                          dx + slice.first, channels,        slice.size()};
    if (is_partition(windows)) {
      stencil.each({examples.first * stencil.stretches(), examples.last * stencil.stretches()},
                   [&](const Stretch& stretch) { routing.route<false>(stretch); });
      return;
    }
    for (Index example = examples.first; example < examples.last; ++example) {
      float* image = dx + example * windows.pixels() * channels + slice.first;
      const Index runs = slices == 1 ? 1 : windows.pixels();
      for (Index i = 0; i < runs; ++i) {
        std::fill_n(image + i * channels, windows.pixels() / runs * slice.size(), 0.0F);
      }
      stencil.each({example * stencil.stretches(), (example + 1) * stencil.stretches()},
                   [&](const Stretch& stretch) { routing.route<true>(stretch); });
    }
  });
}

}  // namespace fnn
