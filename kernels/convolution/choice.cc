// Which form a convolution takes.
#include "convolution/forms.h"
#include "vector.h"

namespace fnn {
namespace {

// Beyond this, the transformed weights of even a few outputs would not be scratch of bounded size.
constexpr Index kMaxWinogradChannels = 4096;

bool is_depthwise(const Convolution& conv) { return conv.inputs == 1 && conv.outputs == 1; }

bool allows_winograd(const Convolution& conv) {
  const auto& [depth, height, width] = conv.windows.axes;
  const auto fits = [&](const Axis& axis) {
    // Rounding noise from later positions must stay out of a causal convolution.
    const Index after = axis.output + axis.window - 1 - axis.size - axis.before;
    return axis.stride == 1 && axis.dilation == 1 && axis.before <= after;
  };
  const bool flat = depth.size == 1 && depth.output == 1 && depth.window == 1 && depth.before == 0;
  const bool square = height.window == width.window && (width.window == 3 || width.window == 5);
  return conv.algorithm != Algorithm::kDirect && conv.groups == 1 && flat && square &&
         fits(height) && fits(width) && conv.inputs <= kMaxWinogradChannels &&
         conv.outputs <= kMaxWinogradChannels;
}

// Costs are in multiplications. `benchmarks/convolution.py --forms` sets the constants.
bool winograd_pays(const Convolution& conv) {
  const auto& [depth, height, width] = conv.windows.axes;
  const Index side = winograd::kTile + 1 - width.window;
  const Index tiles = ceil_div(height.output, side) * ceil_div(width.output, side);
  const Index pairs = conv.inputs * padded(conv.outputs);
  const Index for_tile = pairs + 10 * (padded(conv.inputs) + padded(conv.outputs));
  const Index terms = winograd::kTile * winograd::kTile;
  const Index cost = terms * (conv.windows.batch * tiles * for_tile + 24 * pairs);
  return cost < conv.rows() * conv.windows.cells() * pairs;
}

bool takes_winograd(const Convolution& conv) {
  return allows_winograd(conv) && (conv.algorithm == Algorithm::kWinograd || winograd_pays(conv));
}

// A transform would let noise through the cells that a masked kernel, as in PixelCNN, has zeroed.
bool is_masked(const Convolution& conv, const float* w) {
  const Index cell = conv.inputs * conv.width();
  for (Index i = 0; i < conv.windows.cells(); ++i) {
    if (is_blank(w + i * cell, cell)) return true;
  }
  return false;
}

Threads sharing(const Threads& threads, const Convolution& conv) {
  return threads.worth(conv.rows() * conv.weights() * (is_depthwise(conv) ? 4 : 1));
}

}  // namespace

void convolve(const Threads& threads, const Convolution& conv, const float* x, const float* w,
              float* y) {
  auto* form = is_depthwise(conv) ? depthwise::convolve : unfolded::convolve;
  if (takes_winograd(conv) && !is_masked(conv, w)) form = winograd::convolve;
  form(sharing(threads, conv), conv, x, w, y);
}

void input_gradient(const Threads& threads, const Convolution& conv, const float* dy,
                    const float* w, float* dx) {
  auto* form = is_depthwise(conv) ? depthwise::input_gradient : unfolded::input_gradient;
  if (takes_winograd(conv) && !is_masked(conv, w)) form = winograd::input_gradient;
  form(sharing(threads, conv), conv, dy, w, dx);
}

void weight_gradient(const Threads& threads, const Convolution& conv, const float* x,
                     const float* dy, float* dw) {
  auto* form = is_depthwise(conv) ? depthwise::weight_gradient : unfolded::weight_gradient;
  if (takes_winograd(conv)) form = winograd::weight_gradient;
  form(sharing(threads, conv), conv, x, dy, dw);
}

}  // namespace fnn
