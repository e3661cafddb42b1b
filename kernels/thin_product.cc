// A few rows times a large matrix, as in decoding. The matrix is read once, in its order, unpacked.
#include "kernels.h"
#include "vector.h"

namespace fnn {
namespace {

constexpr int kTogether = 8;          // rows of the matrix that are read side by side
constexpr Index kPartSize = 1 << 16;  // the least floats of the matrix for a task
constexpr Index kSumParts = 4;

// Adds the products with `Count` rows of the matrix, from `first` on.
template <int Count>
FNN_INLINE void add_rows(const ThinProduct& p, Index first, float* y) {
  const float* rows = p.matrix + first * p.columns;
  const float* next = rows + Count * p.columns;
  each_vector(p.columns, [&](Index column, auto lanes) FNN_INLINED {
    std::array<Vec, Count> weights;
    FNN_UNROLL
    for (int k = 0; k < Count; ++k) weights[k] = lanes.load(rows + k * p.columns + column);
    FNN_UNROLL
    for (Index i = 0; i < Count * kLanes; i += 16) __builtin_prefetch(next + column * Count + i);
    for (Index row = 0; row < p.rows; ++row) {
      const float* x = p.x + row * p.depth + first;
      Vec sum{};
      FNN_UNROLL
      for (int k = 0; k < Count; ++k) sum += weights[k] * x[k];
      add_to(lanes, y + row * p.columns + column, sum);
    }
  });
}

void by_rows(const Threads& threads, const ThinProduct& p, float* y) {
  const Index most = std::min(kSumParts, ceil_div(p.depth, kTogether));
  const Index parts = std::clamp<Index>(p.depth * p.columns / kPartSize, 1, most);
  const PartialSums sums(y, p.rows * p.columns, parts);
  threads.each(parts, [&](Index part) {
    const Range own = Range{0, p.depth}.part(part, parts, kTogether);
    std::fill_n(sums.part(part), p.rows * p.columns, 0.0F);
    Index k = own.first;
    for (; k + kTogether <= own.last; k += kTogether) add_rows<kTogether>(p, k, sums.part(part));
    for (; k < own.last; ++k) add_rows<1>(p, k, sums.part(part));
  });
  sums.finish(Threads());
}

// The `Count` columns of the result from `first` on, whose weights are rows of the matrix.
template <int Count>
FNN_INLINE void dot_rows(const ThinProduct& p, Index first, float* y) {
  const float* rows = p.matrix + first * p.depth;
  for (Index row = 0; row < p.rows; ++row) {
    const float* next = rows + Count * p.depth + row * Count * p.depth / p.rows;
    std::array<Vec, Count> sums{};
    each_vector(p.depth, [&](Index k, auto lanes) FNN_INLINED {
      const Vec x = lanes.load(p.x + row * p.depth + k);
      FNN_UNROLL
      for (int i = 0; i < Count; ++i) sums[i] += x * lanes.load(rows + i * p.depth + k);
      for (Index i = 0; i * p.rows < Count * kLanes; i += 16) __builtin_prefetch(next + i);
      next += Count * kLanes / p.rows;
    });
    for (int i = 0; i < Count; ++i) y[row * p.columns + first + i] = sum_of(sums[i]);
  }
}

void by_columns(const Threads& threads, const ThinProduct& p, float* y) {
  const Index most = std::min(kMaxParts, ceil_div(p.columns, kTogether));
  const Index parts = std::clamp<Index>(p.depth * p.columns / kPartSize, 1, most);
  threads.each(parts, [&](Index part) {
    const Range own = Range{0, p.columns}.part(part, parts, kTogether);
    Index j = own.first;
    for (; j + kTogether <= own.last; j += kTogether) dot_rows<kTogether>(p, j, y);
    for (; j < own.last; ++j) dot_rows<1>(p, j, y);
  });
}

}  // namespace

void thin_product(const Threads& threads, const ThinProduct& product, float* y) {
  (product.transposed ? by_columns : by_rows)(threads, product, y);
}

}  // namespace fnn
