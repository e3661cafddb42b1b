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

// Adds each tap's sum of x * dy over some pixels of a stretch to `total`.
FNN_INLINE void add_products(const Stretch& stretch, Range some, Index channels, const float* x,
                             const float* dy, float* total) {
  const Index step = stretch.source_step * channels;
  each_bundle<8>(channels, [=](Index c, auto vectors, auto lanes) FNN_INLINED {
    constexpr int kVectors = vectors;
    for (const Tap tap : *stretch.taps) {
      const float* given = dy + (stretch.target + some.first) * channels + c;
      const float* source = x + tap.source * channels + some.first * step + c;
      Vec sums[kVectors] = {};
      for (Index i = 0; i < some.size(); ++i, given += channels, source += step) {
        FNN_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          sums[j] += lanes.load(source + j * kLanes) * lanes.load(given + j * kLanes);
        }
      }
      FNN_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        add_to(lanes, total + tap.cell * channels + c + j * kLanes, sums[j]);
      }
    }
  });
}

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
    // A long running sum loses precision, so it is moved to a wider one now and then.
    std::vector<double> total(conv.weights());
    const Scratch recent(conv.weights());
    in_pieces(Range{0, all}.part(part, parts), 32, 1, [&](Range stretches) {
      std::fill_n(recent.data(), conv.weights(), 0.0F);
      stencil.each(stretches, [&](const Stretch& stretch) {
        // So few pixels stay in the first cache from one tap to the next.
        for (Index i = 0; i < stretch.count; i += 16) {
          add_products(stretch, {i, std::min(i + 16, stretch.count)}, channels, x, dy,
                       recent.data());
        }
      });
      add_widened(recent.data(), conv.weights(), total.data());
    });
    narrow(total, sums.part(part));
  });
  sums.finish(threads);
}

}  // namespace fnn::depthwise
