// Runs every kernel on seeded shapes, for builds that Python cannot load: ThreadSanitizer's, and
// those for other processors. Any number of threads must give the same bits.
//
//   check write FILE      records the results of a build that the Python tests compare with float64
//   check compare FILE    fails unless this build's results are close to those
#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <valarray>
#include <vector>

#include "kernels.h"

namespace {

using fnn::Index;
using fnn::Threads;
using Array = std::vector<float>;
using Results = std::vector<Array>;

constexpr int kSeeds = 40;

class Draw {
 public:
  explicit Draw(int seed) : engine_(seed) {}

  Index below(Index count) { return static_cast<Index>(engine_() % count); }
  Index among(const std::vector<Index>& choices) { return choices[engine_() % choices.size()]; }
  Index width() { return among({1, 3, 4, 5, 8, 15, 16, 17, 24, 33, 49, 70}); }

  Array floats(Index count, float scale = 1) {
    Array values(count);
    for (float& value : values) value = static_cast<float>(below(2001) - 1000) / 1000 * scale;
    return values;
  }

  std::valarray<bool> flags(Index count) {
    std::valarray<bool> values(count);
    for (bool& value : values) value = below(5) > 0;
    return values;
  }

  fnn::Windows windows(Index tile) {
    fnn::Windows windows{among({1, 2, 9}), {}};
    const Index rank = tile > 0 ? 2 : 1 + below(3);
    for (Index i = 3 - rank; i < 3; ++i) {
      fnn::Axis& axis = windows.axes[i];
      axis.window = tile > 0 ? tile : 1 + below(3);
      if (tile == 0) axis.stride = 1 + below(2), axis.dilation = 1 + below(2);
      axis.before = below(axis.window);
      axis.size = axis.span() + below(rank == 1 ? 400 : 60 / (rank * rank));
      axis.output = (axis.size + 2 * axis.before - axis.span()) / axis.stride + 1;
    }
    return windows;
  }

 private:
  std::mt19937 engine_;
};

Results convolution(const Threads& threads, Draw draw) {
  const Index kind = draw.below(5), tile = kind < 2 ? 3 + 2 * kind : 0;
  fnn::Convolution conv{draw.windows(tile), 1, draw.width(), draw.width(),
                        fnn::Algorithm::kWinograd};
  if (kind == 2) conv.groups = 2;
  if (kind == 3) conv = {conv.windows, 4 * conv.inputs - 1, 1, 1};
  const Array x = draw.floats(conv.windows.batch * conv.windows.pixels() * conv.channels());
  const Array w = draw.floats(conv.weights()), dy = draw.floats(conv.rows() * conv.width());
  Results out{Array(dy.size()), Array(x.size()), Array(w.size())};
  convolve(threads, conv, x.data(), w.data(), out[0].data());
  input_gradient(threads, conv, dy.data(), w.data(), out[1].data());
  weight_gradient(threads, conv, x.data(), dy.data(), out[2].data());
  return out;
}

Results pooling(const Threads& threads, Draw draw) {
  fnn::Windows windows = draw.windows(draw.among({2, 3}));
  if (draw.below(2) == 0) {
    for (fnn::Axis& axis : windows.axes) {
      axis.stride = axis.window;
      axis.output = fnn::ceil_div(axis.before + axis.size, axis.window);
    }
  }
  const Index channels = 3 * draw.width();
  const Array x = draw.floats(windows.batch * windows.pixels() * channels);
  const Array dy = draw.floats(windows.batch * windows.positions() * channels);
  Results out{Array(dy.size()), Array(x.size())};
  max_pool(threads, windows, channels, x.data(), out[0].data());
  max_pool_gradient(threads, windows, channels, x.data(), out[0].data(), dy.data(), out[1].data());
  return out;
}

Results normalization(const Threads& threads, Draw draw) {
  const fnn::Table table{2 + draw.below(3000), 2 + draw.width()};
  const Array x = draw.floats(table.rows * table.columns), w = draw.floats(table.columns);
  const Array dy = draw.floats(table.rows * table.columns), pair(2 * table.columns);
  Results out{pair, pair, pair, x, x};
  column_moments(threads, table, x.data(), out[0].data());
  column_sums(threads, table, x.data(), w.data(), dy.data(), out[1].data());
  layer_norm(threads, table, 0.1F, x.data(), w.data(), w.data(), out[3].data());
  layer_norm_gradient(threads, table, 0.1F, x.data(), w.data(), dy.data(), out[4].data(),
                      out[2].data());
  return out;
}

Results attention(const Threads& threads, Draw draw) {
  const Index length = 2 + draw.below(110), heads = 1 + draw.below(2), size = draw.width();
  const std::valarray<bool> flags = draw.flags(2 * length * length);
  const Array q = draw.floats(2 * length * 2 * size), dy = draw.floats(2 * length * 2 * size);
  const Array k = draw.floats(2 * length * heads * size),
              v = draw.floats(2 * length * heads * size);
  const fnn::Mask allowed{&flags[0], {length, 0, 0, 1}};
  const fnn::Mask kept{&flags[0], {0, length * length, length, 1}};
  fnn::Attention a{2,       length, length,   2,        heads,   size, draw.below(2) == 0,
                   allowed, kept,   q.data(), k.data(), v.data()};
  a.window = draw.below(2) * draw.below(length);
  Results out{q, q, k, k};
  attend(threads, a, out[0].data());
  attention_gradient(threads, a, dy.data(), out[1].data(), out[2].data(), out[3].data());
  return out;
}

Results recurrence(const Threads& threads, Draw draw) {
  fnn::Recurrence r{1 + draw.below(6), draw.among({1, 7, 30}), draw.width(), draw.below(2) == 0,
                    draw.below(2) == 0};
  if (r.batch == 1) r.features += 300;
  const Index rows = r.steps * r.batch;
  const std::valarray<bool> real = draw.flags(rows);
  const Array weight = draw.floats(r.features * r.width(), 0.1F), bias = draw.floats(r.width());
  const Array start = draw.floats(r.parts() * r.batch * r.features);
  const Array given = draw.floats(rows * r.width()), dy = draw.floats(rows * r.features);
  r.real = &real[0], r.weight = weight.data(), r.start = start.data();
  Results out{dy, given, dy, start, given, given, start};
  recur(threads, r, given.data(), bias.data(), {out[0].data(), out[1].data(), out[2].data()},
        out[3].data());
  recurrence_gradient(threads, r, {out[0].data(), out[1].data(), out[2].data()}, dy.data(),
                      start.data(), out[4].data(), out[5].data(), out[6].data());
  return out;
}

Results thin(const Threads& threads, Draw draw) {
  fnn::ThinProduct p{1 + draw.below(9), 1 + draw.below(600), 1 + draw.below(600),
                     draw.below(2) == 0};
  const Array x = draw.floats(p.rows * p.depth), matrix = draw.floats(p.depth * p.columns);
  p.x = x.data(), p.matrix = matrix.data();
  Results out{draw.floats(p.rows * p.columns)};
  thin_product(threads, p, out[0].data());
  return out;
}

Results mask(const Threads& threads, Draw draw) {
  const Index count = 1 + draw.below(200000);
  const std::array<std::uint32_t, 2> key = {static_cast<std::uint32_t>(count), 7};
  std::valarray<bool> drawn(count);
  bernoulli(threads, key.data(), draw.below(1 << 23), count, &drawn[0]);
  return {Array(std::begin(drawn), std::end(drawn))};
}

Results on_threads(Results (*kernel)(const Threads&, Draw), int seed, Index count) {
  std::vector<std::thread> helpers;
  std::mutex lock;
  const auto schedule = [&](std::function<void()> task) {
    const std::lock_guard<std::mutex> held(lock);
    helpers.emplace_back(std::move(task));
  };
  Results results = kernel(Threads(count, schedule), Draw(seed));
  for (std::thread& helper : helpers) helper.join();
  return results;
}

bool matches_record(const Array& got, std::fstream& file, bool writing) {
  Array want = got;
  const auto bytes = static_cast<std::streamsize>(want.size() * sizeof(float));
  if (writing) return file.write(reinterpret_cast<char*>(want.data()), bytes).good();
  file.read(reinterpret_cast<char*>(want.data()), bytes);
  float largest = 0;
  for (const float value : want) largest = std::max(largest, std::abs(value));
  const auto close = [&](float a, float b) { return std::abs(a - b) <= 1e-5F * largest; };
  return file.good() && std::equal(got.begin(), got.end(), want.begin(), close);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  const bool writing = std::string(arguments[1]) == "write";
  std::fstream file(arguments[2], std::ios::binary | (writing ? std::ios::out : std::ios::in));
  int failures = 0, cases = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    for (auto* kernel : {convolution, pooling, normalization, attention, recurrence, thin, mask}) {
      const Results alone = on_threads(kernel, seed, 1);
      bool right = alone == on_threads(kernel, seed, 2 + seed % 6);
      for (const Array& result : alone) right &= matches_record(result, file, writing);
      if (!right) std::cout << "case " << cases << " failed\n";
      failures += right ? 0 : 1;
      ++cases;
    }
  }
  std::cout << cases - failures << " of " << cases << " cases passed\n";
  return failures == 0 ? 0 : 1;
}
