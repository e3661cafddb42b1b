// With one channel in each group, a convolution is a sum of shifted products.
#include "convolution/forms.h"
#include "stencil.h"

namespace fnn::depthwise {
namespace {

struct WeightedSum {
  static constexpr float kStart = 0;
  const float* w;
  Index channels;

  static FNN_INLINE Vec join(Vec a, Vec b) { return a + b; }
  template <class Lanes>
  FNN_INLINE Vec term(Vec x, Index cell, Index channel, Lanes lanes) const {
    return x * lanes.load(w + cell * channels + channel);
  }
};

}  // namespace

void convolve(const Threads& threads, const Convolution& conv, const float* x, const float* w,
              float* y) {
  Stencil(conv.windows, false).fold(threads, conv.groups, x, y, WeightedSum{w, conv.groups});
}

void input_gradient(const Threads& threads, const Convolution& conv, const float* dy,
                    const float* w, float* dx) {
  Stencil(conv.windows, true).fold(threads, conv.groups, dy, dx, WeightedSum{w, conv.groups});
}

void weight_gradient(const Threads& threads, const Convolution& conv, const float* x,
                     const float* dy, float* dw) {
  const Stencil stencil(conv.windows, false);
  const Index channels = conv.groups, all = conv.windows.batch * stencil.stretches();
  const Index parts = std::min({all, kMaxParts, ceil_div(conv.rows(), 64)});
  const PartialSums sums(dw, conv.weights(), parts);
  threads.each(parts, [&](Index part) {
    // Parts lie side by side, and threads would fight over their cache lines.
    const Scratch total(conv.weights());
    std::fill_n(total.data(), conv.weights(), 0.0F);
    stencil.each(Range{0, all}.part(part, parts), [&](const Stretch& stretch) {
      const Index step = stretch.source_step * channels, count = stretch.count;
      if (stretch.taps->empty()) return;
      prefetch(dy + stretch.target * channels, count * channels);
      prefetch(x + stretch.taps->back().source * channels, (count - 1) * step + channels);
      each_vector(channels, [&](Index c, auto lanes) {
        const float* given = dy + stretch.target * channels + c;
        for (const Tap tap : *stretch.taps) {
          const float* source = x + tap.source * channels + c;
          const auto term = [&](Index i) {
            return lanes.load(source + i * step) * lanes.load(given + i * channels);
          };
          add_to(lanes, total.data() + tap.cell * channels + c, sum_terms(count, term));
        }
      });
    });
    std::copy_n(total.data(), conv.weights(), sums.part(part));
  });
  sums.finish(threads);
}

}  // namespace fnn::depthwise
