// Attention on a block of queries at a time, so that memory is linear in the length. The backward
// pass computes the weights anew.
#include <cmath>
#include <limits>

#include "exponentials.h"
#include "kernels.h"
#include "product.h"

namespace fnn {
namespace {

constexpr Index kBlock = 48;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

// One head's rows of an array of (batch, length, heads, size).
template <class Float>
struct Rows {
  Float* data;
  Index row;

  Rows(Float* array, Index example, Index length, Index head, Index heads, Index size)
      : data(array + (example * length * heads + head) * size), row(heads * size) {}
  Float* at(Index i) const { return data + i * row; }
};

// Rows, or their transpose, as the right side of a product.
class Copy {
 public:
  Copy(const float* from, Index from_row, Index rows, Index size, bool transposed)
      : row_(spaced(transposed ? rows : size)), memory_((transposed ? size : rows) * row_) {
    if (!transposed) {
      for (Index i = 0; i < rows; ++i) copy_padded(from + i * from_row, size, at(i));
      return;
    }
    for (Index i = 0; i < size; ++i) Whole::store(at(i) + padded(rows) - kLanes, Vec{});
    transpose(from, from_row, rows, size, at(0), row_);
  }

  Right right() const { return {at(0), row_}; }

 private:
  float* at(Index i) const { return memory_.data() + i * row_; }

  Index row_;
  Scratch memory_;
};

// Writes `value` where `mask` is false.
void hide(const Mask& mask, Index example, Index head, Index query, Index keys, float value,
          float* row) {
  if (mask.data == nullptr) return;
  const auto [to_example, to_head, to_query, to_key] = mask.strides;
  const auto* shown = reinterpret_cast<const std::uint8_t*>(mask.data) + example * to_example +
                      head * to_head + query * to_query;
  if (to_key == 0) {
    if (shown[0] == 0) std::fill_n(row, keys, value);
    return;
  }
  for (Index key = 0; key < keys; key += kLanes) {
    Ints flags{};
    if (key + kLanes <= keys) {
      FNN_UNROLL
      for (Index i = 0; i < kLanes; ++i) flags[i] = shown[key + i];
    } else {
      for (Index i = 0; key + i < keys; ++i) flags[i] = shown[key + i];
    }
    Whole::store(row + key, flags != 0 ? Whole::load(row + key) : splat(value));
  }
}

// The softmax of `scale` times whole vectors of scores. A row that is all hidden gives zeros.
void softmax(float* row, Index count, float scale) {
  Vec tops = splat(kHidden);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec scores = Whole::load(row + i);
    tops = scores > tops ? scores : tops;
  }
  float top = kHidden;
  for (Index i = 0; i < kLanes; ++i) top = tops[i] > top ? tops[i] : top;
  if (top == kHidden) top = 0;
  const float total = sum_of(sum_terms(count / kLanes, [&](Index i) {
    const Vec weights = exp((Whole::load(row + i * kLanes) - top) * scale);
    Whole::store(row + i * kLanes, weights);
    return weights;
  }));
  const float factor = total == 0 ? 0 : 1 / total;
  for (Index i = 0; i < count; i += kLanes) Whole::store(row + i, Whole::load(row + i) * factor);
}

// The keys and values of one head of one example, and the weights of a block of queries on them.
class Head {
 public:
  Head(const Attention& a, Index example, Index key_head)
      : a_(a),
        example_(example),
        key_head_(key_head),
        row_(spaced(a.keys)),
        keys_(keyed(a.k).data, keyed(a.k).row, a.keys, a.size, true),
        weights_(kBlock * row_) {}

  template <class Float>
  Rows<Float> keyed(Float* array) const {
    return {array, example_, a_.keys, key_head_, a_.key_heads, a_.size};
  }
  template <class Float>
  Rows<Float> queried(Float* array, Index head) const {
    return {array, example_, a_.queries, head, a_.heads, a_.size};
  }

  float scale() const { return 1 / std::sqrt(static_cast<float>(a_.size)); }
  Index row() const { return row_; }
  float* weights(Index i = 0) const { return weights_.data() + i * row_; }

  // Computes the weights, and returns the number of keys that they cover.
  Index weigh(Index head, Range block) const {
    const Index keys = a_.causal ? block.last : a_.keys;
    const Rows q = queried(a_.q, head);
    multiply({block.size(), a_.size, padded(keys)}, {q.at(block.first), q.row, 1}, keys_.right(),
             {weights(), row_});
    for (Index query = block.first; query < block.last; ++query) {
      float* row = weights(query - block.first);
      const Index reach = a_.window == 0 ? std::max(a_.queries, a_.keys) : a_.window;
      const Index seen = a_.causal ? query + 1 : std::min(keys, query + reach);
      std::fill(row, row + std::max<Index>(0, query + 1 - reach), kHidden);
      std::fill(row + seen, row + padded(seen), kHidden);
      hide(a_.allowed, example_, head, query, seen, kHidden, row);
      softmax(row, padded(seen), scale());
      std::fill(row + padded(seen), row + padded(keys), 0.0F);
    }
    return keys;
  }

  // Zeroes what dropout takes from a block of rows like the weights.
  void drop(Index head, Range block, Index keys, float* rows) const {
    for (Index i = 0; i < block.size(); ++i) {
      hide(a_.kept, example_, head, block.first + i, keys, 0, rows + i * row_);
    }
  }

 private:
  const Attention& a_;
  Index example_, key_head_, row_;
  Copy keys_;
  Scratch weights_;
};

Threads sharing(const Threads& threads, const Attention& a) {
  return threads.worth(a.batch * a.heads * a.queries * a.keys * (2 * a.size + 32));
}

}  // namespace

void attend(const Threads& threads, const Attention& attention, float* y) {
  const Attention& a = attention;
  const Index blocks = ceil_div(a.queries, kBlock), heads = a.batch * a.heads;
  // With few heads, the blocks of each are dealt out in turn, since causal ones grow.
  const Index hands = std::min(blocks, ceil_div(2 * threads.count(), heads));
  sharing(threads, a).each(heads * hands, [&](Index task) {
    const Index h = task / hands % a.heads;
    const Head head(a, task / hands / a.heads, h / (a.heads / a.key_heads));
    const Copy values(head.keyed(a.v).data, head.keyed(a.v).row, a.keys, a.size, false);
    const Rows result = head.queried(y, h);
    for (Index i = task % hands; i < blocks; i += hands) {
      const Range block{i * kBlock, std::min(a.queries, (i + 1) * kBlock)};
      const Index keys = head.weigh(h, block);
      head.drop(h, block, keys, head.weights());
      multiply({block.size(), keys, a.size}, {head.weights(), head.row(), 1}, values.right(),
               {result.at(block.first), result.row});
    }
  });
}

void attention_gradient(const Threads& threads, const Attention& attention, const float* dy,
                        float* dq, float* dk, float* dv) {
  const Attention& a = attention;
  const Index sharers = a.heads / a.key_heads, total_row = spaced(a.size);
  sharing(threads, a).each(a.batch * a.key_heads, [&](Index task) {
    const Head head(a, task / a.key_heads, task % a.key_heads);
    const Index row = head.row(), key_row = head.keyed(a.k).row;
    const Copy keys(head.keyed(a.k).data, key_row, a.keys, a.size, false);
    const Copy values(head.keyed(a.v).data, key_row, a.keys, a.size, true);
    const Scratch slopes(kBlock * row), totals(2 * a.keys * total_row);
    float *d_keys = totals.data(), *d_values = d_keys + a.keys * total_row;
    std::fill_n(totals.data(), 2 * a.keys * total_row, 0.0F);
    for (Index h = task % a.key_heads * sharers, end = h + sharers; h < end; ++h) {
      const Rows q = head.queried(a.q, h), given = head.queried(dy, h);
      in_pieces({0, a.queries}, kBlock, 24, [&](Range block) {
        const Index count = block.size(), seen = head.weigh(h, block);
        multiply({count, a.size, padded(seen)}, {given.at(block.first), given.row, 1},
                 values.right(), {slopes.data(), row});
        head.drop(h, block, seen, slopes.data());
        for (Index i = 0; i < count; ++i) {
          float* slope = slopes.data() + i * row;
          const auto weight = [&](Index j) { return Whole::load(head.weights(i) + j); };
          // A huge value at a hidden key may have overflowed, and zero times infinity is NaN.
          for (Index j = 0; j < seen; j += kLanes) {
            Whole::store(slope + j, weight(j) == 0 ? Vec{} : Whole::load(slope + j));
          }
          const float mean = sum_of(
              sum_vectors(seen, [&](Index j, auto) { return weight(j) * Whole::load(slope + j); }));
          const float scale = head.scale();
          for (Index j = 0; j < seen; j += kLanes) {
            Whole::store(slope + j, weight(j) * (Whole::load(slope + j) - mean) * scale);
          }
        }
        head.drop(h, block, seen, head.weights());
        multiply({count, seen, a.size}, {slopes.data(), row, 1}, keys.right(),
                 {head.queried(dq, h).at(block.first), q.row});
        const auto add_transposed = [&](const float* left, Rows<const float> right, float* total) {
          const Copy copy(right.at(block.first), right.row, count, a.size, false);
          multiply({seen, count, padded(a.size)}, {left, 1, row}, copy.right(),
                   {total, total_row, true});
        };
        add_transposed(slopes.data(), q, d_keys);
        add_transposed(head.weights(), given, d_values);
      });
    }
    for (Index key = 0; key < a.keys; ++key) {
      std::copy_n(d_keys + key * total_row, a.size, head.keyed(dk).at(key));
      std::copy_n(d_values + key * total_row, a.size, head.keyed(dv).at(key));
    }
  });
}

}  // namespace fnn
