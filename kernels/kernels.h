// What the kernels compute. All arrays are float32, row-major and channels-last, and none is empty.
// The bits of a result depend on the instruction set, and never on the number of threads.
#pragma once

#include <array>
#include <cstdint>

#include "threads.h"

namespace fnn {

// Output `o` reads the cells `o * stride - before + k * dilation` that lie in [0, size).
struct Axis {
  Index size = 1, output = 1, window = 1, stride = 1, dilation = 1, before = 0;

  Index span() const { return (window - 1) * dilation + 1; }
  Index start(Index position) const { return position * stride - before; }
  bool sticks_out(Index start) const { return start < 0 || start + span() > size; }
};

// With fewer than three spatial axes, the leading ones have one cell.
struct Windows {
  Index batch = 1;
  std::array<Axis, 3> axes;

  // Of one example's input, of its output, and of a window.
  Index pixels() const { return axes[0].size * axes[1].size * axes[2].size; }
  Index positions() const { return axes[0].output * axes[1].output * axes[2].output; }
  Index cells() const { return axes[0].window * axes[1].window * axes[2].window; }
};

// kWinograd takes that form wherever it is allowed, and kAuto only where it also pays.
enum class Algorithm : std::uint8_t { kAuto, kDirect, kWinograd };

// x is (batch, pixels, channels), w is (cells, inputs, width), and y is (batch, positions, width).
struct Convolution {
  Windows windows;
  Index groups = 1, inputs = 1, outputs = 1;  // the last two are for each group
  Algorithm algorithm = Algorithm::kAuto;

  Index channels() const { return groups * inputs; }
  Index width() const { return groups * outputs; }
  Index rows() const { return windows.batch * windows.positions(); }
  Index input_size() const { return windows.batch * windows.pixels() * channels(); }
  Index output_size() const { return rows() * width(); }
  Index weights() const { return windows.cells() * inputs * width(); }
};

void convolve(const Threads& threads, const Convolution& conv, const float* x, const float* w,
              float* y);
void input_gradient(const Threads& threads, const Convolution& conv, const float* dy,
                    const float* w, float* dx);
void weight_gradient(const Threads& threads, const Convolution& conv, const float* x,
                     const float* dy, float* dw);

// A NaN wins. The gradient goes to the first maximum of each window.
void max_pool(const Threads& threads, const Windows& windows, Index channels, const float* x,
              float* y);
void max_pool_gradient(const Threads& threads, const Windows& windows, Index channels,
                       const float* x, const float* y, const float* dy, float* dx);

struct Table {
  Index rows = 1, columns = 1;
};

// The mean of each column, and then each one's variance.
void column_moments(const Threads& threads, Table table, const float* x, float* moments);
// Each column's sum of dy, and then each one's sum of dy * (x - mean).
void column_sums(const Threads& threads, Table table, const float* x, const float* mean,
                 const float* dy, float* sums);

void layer_norm(const Threads& threads, Table table, float eps, const float* x, const float* weight,
                const float* bias, float* y);
// `sums` is the bias's gradient, and then the weight's.
void layer_norm_gradient(const Threads& threads, Table table, float eps, const float* x,
                         const float* weight, const float* dy, float* dx, float* sums);

// Booleans over (batch, heads, queries, keys). An axis that is broadcast has a stride of zero.
struct Mask {
  const bool* data = nullptr;  // null is all true
  std::array<Index, 4> strides{};
};

// q and y are (batch, queries, heads, size); k and v are (batch, keys, key_heads, size).
struct Attention {
  Index batch = 1, queries = 1, keys = 1, heads = 1, key_heads = 1, size = 1;
  bool causal = false;
  Mask allowed, kept;  // before the softmax, and after it
  const float *q = nullptr, *k = nullptr, *v = nullptr;
  Index window = 0;  // unless it is 0, a query sees only keys that are fewer places from it
};

void attend(const Threads& threads, const Attention& attention, float* y);
void attention_gradient(const Threads& threads, const Attention& attention, const float* dy,
                        float* dq, float* dk, float* dv);

// True where the first 23 random bits are below `threshold`. `key` has two words.
void bernoulli(const Threads& threads, const std::uint32_t* key, Index threshold, Index count,
               bool* drawn);

// `x`, (rows, depth), times `matrix`, which is (depth, columns), or the other way if `transposed`.
struct ThinProduct {
  Index rows = 1, depth = 1, columns = 1;
  bool transposed = false;
  const float *x = nullptr, *matrix = nullptr;
};

void thin_product(const Threads& threads, const ThinProduct& product, float* y);

// An LSTM or a GRU over a whole sequence, with PyTorch's order of gates.
struct Recurrence {
  Index steps = 1, batch = 1, features = 1;
  bool lstm = true, reverse = false;
  const bool* real = nullptr;     // (steps, batch); any other step keeps the state
  const float* weight = nullptr;  // (features, width)
  const float* start = nullptr;   // (parts, batch, features)

  Index width() const { return (lstm ? 4 : 3) * features; }
  Index parts() const { return lstm ? 2 : 1; }
};

// What a recurrence leaves for each step of each example.
template <class Float>
struct Trail {
  Float* outputs;  // `features` wide
  Float* gates;    // `width` wide, after their activations
  Float* memory;   // `features` wide: an LSTM's cell, or the state's share of a GRU's candidate
};

// `given` is the input's share of the gates, (steps, batch, width). It may be `trail.gates`.
void recur(const Threads& threads, const Recurrence& recurrence, const float* given,
           const float* bias, Trail<float> trail, float* last);
// `d_held` is for the state's share of the gates. An LSTM's equals `d_given`, and is not written.
void recurrence_gradient(const Threads& threads, const Recurrence& recurrence,
                         Trail<const float> trail, const float* d_outputs, const float* d_last,
                         float* d_given, float* d_held, float* d_start);

}  // namespace fnn
