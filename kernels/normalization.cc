#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"
#include "vector.h"

namespace fnn {
namespace {

// Two sums for each column. `add(rows, sums)` adds those of a few rows, which stay in cache.
template <class Add>
std::vector<double> sum_columns(const Threads& threads, Table table, const Add& add) {
  const Index block = std::clamp<Index>(4096 / table.columns, 32, 64), size = 2 * table.columns;
  const Index parts = std::min(kMaxParts, ceil_div(table.rows, block));
  std::vector<std::vector<double>> sums(parts);
  threads.worth(16 * table.rows * table.columns).each(parts, [&](Index part) {
    sums[part].resize(size);
    in_pieces(Range{0, table.rows}.part(part, parts), block, 1,
              [&](Range rows) { add(rows, sums[part].data()); });
  });
  for (Index part = 1; part < parts; ++part) {
    for (Index i = 0; i < size; ++i) sums[0][i] += sums[part][i];
  }
  return sums[0];
}

// Calls `visit(j, place)` for the j-th of some vectors, from `column` on, in each of `rows`.
template <int Vectors, class Visit>
FNN_INLINE void down_columns(Table table, Range rows, Index column, const Visit& visit) {
  for (Index row = rows.first; row < rows.last; ++row) {
    FNN_UNROLL
    for (int j = 0; j < Vectors; ++j) visit(j, row * table.columns + column + j * kLanes);
  }
}

FNN_INLINE void prefetch_next_rows(const float* place, Table table, Range rows) {
  __builtin_prefetch(place + rows.size() * table.columns);
}

// What standardizes a row.
struct Standard {
  float mean, scale;

  FNN_INLINE Standard(const float* row, Index count, float eps) {
    const auto size = static_cast<float>(count);
    mean = sum_of(sum_vectors(count, [&](Index c, auto lanes) { return lanes.load(row + c); }));
    mean /= size;
    const Vec squares = sum_vectors(count, [&](Index c, auto lanes) {
      const Vec gap = lanes.load(row + c) - mean;
      return gap * gap;
    });
    scale = 1 / std::sqrt(sum_of(squares) / size + eps);
  }

  FNN_INLINE Vec operator()(Vec x) const { return (x - mean) * scale; }
};

}  // namespace

// Each block is summed about its own mean, and blocks are joined in float64 about the first row.
void column_moments(const Threads& threads, Table table, const float* x, float* moments) {
  const Index columns = table.columns;
  const std::vector<double> sums = sum_columns(threads, table, [&](Range rows, double* total) {
    const auto count = static_cast<float>(rows.size());
    const Scratch block(3 * columns);
    float *means = block.data(), *gaps = means + columns, *squares = gaps + columns;
    each_bundle<4>(columns, [=](Index c, auto vectors, auto lanes) FNN_INLINED {
      constexpr int kVectors = vectors;
      Vec mean[kVectors] = {}, gap[kVectors] = {}, square[kVectors] = {};
      down_columns<kVectors>(table, rows, c,
                             [&](int j, Index at) { mean[j] += lanes.load(x + at); });
      FNN_UNROLL
      for (int j = 0; j < kVectors; ++j) mean[j] /= count;
      down_columns<kVectors>(table, rows, c, [&](int j, Index at) {
        if (j % 2 == 0) prefetch_next_rows(x + at, table, rows);
        const Vec centred = lanes.load(x + at) - mean[j];
        gap[j] += centred, square[j] += centred * centred;
      });
      FNN_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        lanes.store(means + c + j * kLanes, mean[j]);
        lanes.store(gaps + c + j * kLanes, gap[j]);
        lanes.store(squares + c + j * kLanes, square[j]);
      }
    });
    for (Index c = 0; c < columns; ++c) {
      const double shift = double{means[c]} - x[c];
      total[c] += count * shift + gaps[c];
      total[columns + c] += squares[c] + shift * (2 * gaps[c] + count * shift);
    }
  });
  const auto count = static_cast<double>(table.rows);
  for (Index c = 0; c < columns; ++c) {
    const double shift = sums[c] / count, variance = sums[columns + c] / count - shift * shift;
    moments[c] = static_cast<float>(x[c] + shift);
    moments[columns + c] = static_cast<float>(variance < 0 ? 0 : variance);
  }
}

void column_sums(const Threads& threads, Table table, const float* x, const float* mean,
                 const float* dy, float* sums) {
  const Index columns = table.columns;
  const auto add = [&](Range rows, double* total) {
    const Scratch block(2 * columns);
    each_bundle<4>(columns, [&](Index c, auto vectors, auto lanes) FNN_INLINED {
      constexpr int kVectors = vectors;
      Vec plain[kVectors] = {}, weighted[kVectors] = {};
      down_columns<kVectors>(table, rows, c, [&](int j, Index at) {
        if (j % 2 == 0)
          prefetch_next_rows(x + at, table, rows), prefetch_next_rows(dy + at, table, rows);
        const Vec given = lanes.load(dy + at);
        plain[j] += given;
        weighted[j] += given * (lanes.load(x + at) - lanes.load(mean + c + j * kLanes));
      });
      FNN_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        lanes.store(block.data() + c + j * kLanes, plain[j]);
        lanes.store(block.data() + columns + c + j * kLanes, weighted[j]);
      }
    });
    add_widened(block.data(), 2 * columns, total);
  };
  narrow(sum_columns(threads, table, add), sums);
}

void layer_norm(const Threads& threads, Table table, float eps, const float* x, const float* weight,
                const float* bias, float* y) {
  const Index columns = table.columns, tasks = std::min(table.rows, 8 * threads.count());
  threads.worth(16 * table.rows * columns).each(tasks, [&](Index task) {
    const Range rows = Range{0, table.rows}.part(task, tasks);
    for (Index at = rows.first * columns; at < rows.last * columns; at += columns) {
      const Standard standard(x + at, columns, eps);
      each_vector(columns, [&](Index c, auto lanes) {
        const Vec normal = standard(lanes.load(x + at + c));
        lanes.store(y + at + c, normal * lanes.load(weight + c) + lanes.load(bias + c));
      });
    }
  });
}

void layer_norm_gradient(const Threads& threads, Table table, float eps, const float* x,
                         const float* weight, const float* dy, float* dx, float* sums) {
  const Index columns = table.columns;
  const auto add = [&](Range rows, double* total) {
    const Scratch block(2 * columns);
    std::fill_n(block.data(), 2 * columns, 0.0F);
    for (Index at = rows.first * columns; at < rows.last * columns; at += columns) {
      const Standard standard(x + at, columns, eps);
      const auto scaled = [&](Index c, auto lanes) {
        return lanes.load(dy + at + c) * lanes.load(weight + c);
      };
      const auto moment = [&](Index c, auto lanes) {
        return scaled(c, lanes) * standard(lanes.load(x + at + c));
      };
      const float shift = sum_of(sum_vectors(columns, scaled)) / static_cast<float>(columns);
      const float slope = sum_of(sum_vectors(columns, moment)) / static_cast<float>(columns);
      each_vector(columns, [&](Index c, auto lanes) {
        const Vec given = lanes.load(dy + at + c), normal = standard(lanes.load(x + at + c));
        lanes.store(dx + at + c, standard.scale * (scaled(c, lanes) - shift - normal * slope));
        add_to(lanes, block.data() + c, given);
        add_to(lanes, block.data() + columns + c, given * normal);
      });
    }
    add_widened(block.data(), 2 * columns, total);
  };
  narrow(sum_columns(threads, table, add), sums);
}

}  // namespace fnn
