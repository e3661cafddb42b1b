// The three forms of a convolution, each with the functions that `kernels.h` declares for it.
#pragma once

#include "kernels.h"

// Any convolution, as products of unfolded windows.
namespace fnn::unfolded {
void convolve(const Threads& threads, const Convolution& conv, const float* x, const float* w,
              float* y);
void input_gradient(const Threads& threads, const Convolution& conv, const float* dy,
                    const float* w, float* dx);
void weight_gradient(const Threads& threads, const Convolution& conv, const float* x,
                     const float* dy, float* dw);
}  // namespace fnn::unfolded

// One input and one output in each group.
namespace fnn::depthwise {
void convolve(const Threads& threads, const Convolution& conv, const float* x, const float* w,
              float* y);
void input_gradient(const Threads& threads, const Convolution& conv, const float* dy,
                    const float* w, float* dx);
void weight_gradient(const Threads& threads, const Convolution& conv, const float* x,
                     const float* dy, float* dw);
}  // namespace fnn::depthwise

// One group, two axes, a window of 3x3 or 5x5, and no stride or dilation.
namespace fnn::winograd {
// A tile of this many pixels a side gives `kTile + 1 - window` outputs a side.
constexpr Index kTile = 6;

void convolve(const Threads& threads, const Convolution& conv, const float* x, const float* w,
              float* y);
void input_gradient(const Threads& threads, const Convolution& conv, const float* dy,
                    const float* w, float* dx);
void weight_gradient(const Threads& threads, const Convolution& conv, const float* x,
                     const float* dy, float* dw);
}  // namespace fnn::winograd
