// Work for a borrowed pool of threads, and scratch memory for each of them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

namespace fnn {

using Index = std::int64_t;

// A sum is cut into at most this many parts, whatever the number of threads, so that a run repeats.
constexpr Index kMaxParts = 32;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index first = 0, last = 0;

  Index size() const { return last - first; }
  Range after() const { return {last, last + size()}; }
  // Part `i` of `parts` nearly equal ones. Each but the last is a multiple of `unit`.
  Range part(Index i, Index parts, Index unit = 1) const {
    const Index units = ceil_div(size(), unit);
    const Index end = i + 1 == parts ? last : first + units * (i + 1) / parts * unit;
    return {first + units * i / parts * unit, end};
  }
};

// Calls `visit` on nearly equal pieces of `range`. `most` is a multiple of `unit`.
template <class Visit>
void in_pieces(Range range, Index most, Index unit, const Visit& visit) {
  const Index pieces = ceil_div(range.size(), most);
  for (Index i = 0; i < pieces; ++i) visit(range.part(i, pieces, unit));
}

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Threads() = default;
  Threads(Index count, Schedule schedule) : count_(count), schedule_(std::move(schedule)) {}

  Index count() const { return count_; }
  // These threads, or the caller alone if so few multiplications would not repay waking them.
  Threads worth(Index work) const;
  // Calls `task(i)` for each i below `tasks`, and returns when all have ended.
  void each(Index tasks, const std::function<void(Index)>& task) const;

 private:
  Index count_ = 1;
  Schedule schedule_;
};

// Uninitialized floats. A thread keeps them for its next kernel, which saves faulting in pages.
class Scratch {
 public:
  explicit Scratch(Index size);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  float* data() const { return block_.data.get(); }

  struct Free {
    void operator()(float* data) const;
  };
  struct Block {
    std::unique_ptr<float, Free> data;
    Index size = 0;
  };

 private:
  Block block_;
};

// Partial sums of an array, which tasks write and `finish` adds in order.
class PartialSums {
 public:
  PartialSums(float* total, Index size, Index parts)
      : total_(total), size_(size), parts_(parts), others_(size * (parts - 1)) {}

  float* part(Index i) const { return i == 0 ? total_ : others_.data() + (i - 1) * size_; }
  void finish(const Threads& threads) const;

 private:
  float* total_;
  Index size_, parts_;
  Scratch others_;
};

}  // namespace fnn
