// A vector register of the instruction set that this file is compiled for.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "threads.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define FNN_INLINE inline __attribute__((always_inline))
#define FNN_INLINED __attribute__((always_inline))
#define FNN_UNROLL _Pragma("GCC unroll 16")
#define FNN_UNROLL_TWICE _Pragma("GCC unroll 2")

namespace fnn {

// FNN_WIDE has the compiler make 16 lanes of narrower ones, to test that width on any processor.
#if defined(__AVX512F__) || defined(FNN_WIDE)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#else
constexpr Index kLanes = 4, kRegisters = 32;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr Index padded(Index floats) { return round_up(floats, kLanes); }
// An odd number of cache lines, so that rows at this distance do not evict each other.
constexpr Index spaced(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

FNN_INLINE Vec splat(float value) { return value - Vec{}; }

// Reads and writes whole vectors.
struct Whole {
  static FNN_INLINE Vec load(const float* from) {
    Vec vector;
    std::memcpy(&vector, from, sizeof(Vec));
    return vector;
  }
  static FNN_INLINE void store(float* to, Vec vector) { std::memcpy(to, &vector, sizeof(Vec)); }
  static FNN_INLINE Vec only(Vec vector) { return vector; }
};

// Reads and writes the first lanes of a vector, which are fewer than all. The others read as zero.
class Part {
 public:
  explicit Part(Index count) : count_(count) {}

  FNN_INLINE Vec load(const float* from) const {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count_) - 1), from);
#elif defined(__AVX2__) && !defined(FNN_WIDE)
    return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(mask()));
#else
    Vec vector{};
    FNN_UNROLL
    for (Index i = 0; i + 1 < kLanes; ++i) vector[i] = i < count_ ? from[i] : 0;
    return vector;
#endif
  }

  FNN_INLINE void store(float* to, Vec vector) const {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count_) - 1), vector);
#else
    // AVX2's masked store takes AMD's processors 40 micro-operations.
    const char* from = reinterpret_cast<const char*>(&vector);
    FNN_UNROLL
    for (Index run = kLanes / 2; run > 0; run /= 2) {
      const Index done = count_ & ~(2 * run - 1);
      if ((count_ & run) != 0) std::memcpy(to + done, from + 4 * done, 4 * run);
    }
#endif
  }

  FNN_INLINE Vec only(Vec vector) const { return mask() ? vector : Vec{}; }

 private:
  FNN_INLINE Ints mask() const {
    static constexpr std::array<std::int32_t, 16> kOrder = {0, 1, 2,  3,  4,  5,  6,  7,
                                                            8, 9, 10, 11, 12, 13, 14, 15};
    Ints order;
    std::memcpy(&order, kOrder.data(), sizeof(Ints));
    return order < static_cast<std::int32_t>(count_);
  }

  Index count_;
};

// Calls `visit(offset, lanes)` for each vector of `count` floats. `lanes` is a Whole or a Part.
template <class Visit>
FNN_INLINE void each_vector(Index count, const Visit& visit) {
  Index offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) visit(offset, Whole{});
  if (offset < count) visit(offset, Part(count - offset));
}

// As `each_vector`, with up to `Most` vectors at once: `visit(offset, vectors, lanes)`, where
// `vectors` is a constant. Rows that are walked this way are read most nearly in their order.
template <int Most, class Visit>
FNN_INLINE void each_bundle(Index count, const Visit& visit, Index offset = 0) {
  constexpr std::integral_constant<int, Most> kVectors;
  for (; offset + Most * kLanes <= count; offset += Most * kLanes) visit(offset, kVectors, Whole{});
  if constexpr (Most > 1) {
    each_bundle<Most / 2>(count, visit, offset);
  } else if (offset < count) {
    visit(offset, kVectors, Part(count - offset));
  }
}

// As `each_vector`, for work that may be done twice: the last vector overlaps its neighbour.
template <class Visit>
FNN_INLINE void cover(Index count, const Visit& visit) {
  if (count < kLanes) return visit(0, Part(count));
  for (Index offset = 0; offset < count; offset += kLanes) {
    visit(std::min(offset, count - kLanes), Whole{});
  }
}

template <class Lanes>
FNN_INLINE void add_to(Lanes lanes, float* to, Vec vector) {
  lanes.store(to, lanes.load(to) + vector);
}

// Asks for what a pass through an array in its order will meet a little later.
FNN_INLINE void prefetch_beyond(const float* place) { __builtin_prefetch(place + 512); }

// Memory that is asked for a few lines at a time during other work, to be in cache when it is used.
class Lookahead {
 public:
  Lookahead() = default;
  // The share of an array of `size` floats that falls to `some` of so many `items`.
  Lookahead(const float* array, Index size, Range some, Index items) {
    const double each = static_cast<double>(size) / static_cast<double>(items);
    const auto place = [&](Index i) {
      return std::min(static_cast<Index>(static_cast<double>(i) * each), size);
    };
    next_ = array + place(some.first);
    left_ = std::min(place(some.last) - place(some.first), kMost);
  }

  FNN_INLINE void fetch() {
    if (left_ <= 0) return;
    FNN_UNROLL
    for (Index i = 0; i < kStep; i += 16) __builtin_prefetch(next_ + i, 0, 2);
    next_ += kStep, left_ -= kStep;
  }

 private:
  // More would leave the cache again.
  static constexpr Index kMost = Index{1} << 15;
  static constexpr Index kStep = 48;

  const float* next_ = nullptr;
  Index left_ = 0;
};

// Also writes zeros up to the end of the last vector.
FNN_INLINE void copy_padded(const float* from, Index count, float* to) {
  each_vector(count, [&](Index i, auto lanes) { Whole::store(to + i, lanes.load(from + i)); });
}

inline void add_widened(const float* terms, Index count, double* sums) {
  for (Index i = 0; i < count; ++i) sums[i] += terms[i];
}

inline void narrow(const std::vector<double>& sums, float* to) {
  for (const double sum : sums) *to++ = static_cast<float>(sum);
}

// The sum of `term(i)` for each i below `count`, in four chains that do not wait for each other.
template <class Term>
FNN_INLINE Vec sum_terms(Index count, const Term& term) {
  Vec first{}, second{}, third{}, fourth{};
  Index i = 0;
  for (; i + 4 <= count; i += 4) {
    first += term(i), second += term(i + 1), third += term(i + 2), fourth += term(i + 3);
  }
  for (; i < count; ++i) first += term(i);
  return (first + second) + (third + fourth);
}

// The sum over a row of `count` floats of `term(offset, lanes)`, still as a vector.
template <class Term>
FNN_INLINE Vec sum_vectors(Index count, const Term& term) {
  const Vec sum = sum_terms(count / kLanes, [&](Index i) { return term(i * kLanes, Whole{}); });
  if (count % kLanes == 0) return sum;
  const Part lanes(count % kLanes);
  return sum + lanes.only(term(count / kLanes * kLanes, lanes));
}

FNN_INLINE float sum_of(Vec vector) {
  FNN_UNROLL
  for (Index half = kLanes / 2; half > 0; half /= 2) {
    FNN_UNROLL
    for (Index i = 0; i < half; ++i) vector[i] += vector[i + half];
  }
  return vector[0];
}

// Whether all `count` floats are zero. It stops at the first vector that is not.
FNN_INLINE bool is_blank(const float* values, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    const Vec vector = i + kLanes <= count ? Whole::load(values + i)  //
                                           : Part(count - i).load(values + i);
    std::array<std::uint64_t, kLanes / 2> words{};
    std::memcpy(words.data(), &vector, sizeof(Vec));
    std::uint64_t any = 0;
    for (const std::uint64_t word : words) any |= word;
    if ((any & 0x7fffffff7fffffffU) != 0) return false;
  }
  return true;
}

}  // namespace fnn
