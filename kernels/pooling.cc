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
    const auto route = [&](const Stretch& stretch) {
      for (Index i = 0; i < stretch.count; ++i) {
        const Index output = (stretch.target + i) * channels + slice.first;
        const Index shift = i * stretch.source_step * channels + slice.first;
        each_vector(slice.size(), [&](Index c, auto lanes) {
          const Vec top = lanes.load(y + output + c);
          Vec unclaimed = lanes.load(dy + output + c);
          for (const Tap tap : *stretch.taps) {
            const Index at = tap.source * channels + shift + c;
            const Vec value = lanes.load(x + at);
            const Ints wins = (value == top) | is_nan(value);
            add_to(lanes, dx + at, wins ? unclaimed : Vec{});
            unclaimed = wins ? Vec{} : unclaimed;
          }
        });
      }
    };
    for (Index example = examples.first; example < examples.last; ++example) {
      float* image = dx + example * windows.pixels() * channels + slice.first;
      const Index runs = slices == 1 ? 1 : windows.pixels();
      for (Index i = 0; i < runs; ++i) {
        std::fill_n(image + i * channels, windows.pixels() / runs * slice.size(), 0.0F);
      }
      stencil.each({example * stencil.stretches(), (example + 1) * stencil.stretches()}, route);
    }
  });
}

}  // namespace fnn
