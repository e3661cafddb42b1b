#include "threads.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <new>
#include <thread>
#include <vector>

namespace fnn {
namespace {

constexpr Index kLeastSharedWork = Index{1} << 19;
constexpr std::align_val_t kCacheLine{64};

#ifdef __SANITIZE_ADDRESS__
constexpr Index kLargestKept = 0;  // a reused block would hide an overrun
#else
constexpr Index kLargestKept = Index{1} << 22;
#endif

// Scratches nest, and each depth has its own block.
thread_local std::array<Scratch::Block, 12> kept;
thread_local std::size_t depth = 0;

// The tasks that one thread starts with. They are neighbours, so it goes through memory in order.
struct alignas(64) Queue {
  std::atomic<Index> next{0};
  Index last = 0;
};

struct Progress {
  Progress(Index tasks, Index threads) : queues(threads) {
    for (Index i = 0; i < threads; ++i) {
      const Range own = Range{0, tasks}.part(i, threads);
      queues[i].next = own.first, queues[i].last = own.last;
    }
  }

  std::vector<Queue> queues;
  std::atomic<Index> done{0};
  std::atomic<bool> out_of_memory{false};
};

}  // namespace

Threads Threads::worth(Index work) const { return work < kLeastSharedWork ? Threads() : *this; }

// The caller may itself be a thread of the pool. So it takes tasks too, and waits only for those
// that are running. A helper that starts late finds none left, and never touches `task`.
void Threads::each(Index tasks, const std::function<void(Index)>& task) const {
  const Index team = std::min(count_, tasks);
  if (team <= 1) {
    for (Index i = 0; i < tasks; ++i) task(i);
    return;
  }
  const auto progress = std::make_shared<Progress>(tasks, team);
  const auto work = [progress, team, &task](Index member) {
    for (Index other = member; other < member + team; ++other) {
      Queue& queue = progress->queues[other % team];
      for (Index i = queue.next++; i < queue.last; i = queue.next++) {
        try {
          task(i);
        } catch (const std::bad_alloc&) {
          progress->out_of_memory = true;
        }
        ++progress->done;
      }
    }
  };
  for (Index helper = 1; helper < team; ++helper) schedule_([work, helper] { work(helper); });
  work(0);
  while (progress->done < tasks) std::this_thread::yield();
  if (progress->out_of_memory) throw std::bad_alloc();
}

void Scratch::Free::operator()(float* data) const { ::operator delete(data, kCacheLine); }

Scratch::Scratch(Index size) {
  if (depth < kept.size() && kept[depth].size >= size) {
    block_ = std::exchange(kept[depth], {});
  } else {
    block_.data.reset(static_cast<float*>(::operator new(size * sizeof(float), kCacheLine)));
    block_.size = size;
  }
  ++depth;
}

Scratch::~Scratch() {
  --depth;
  if (depth < kept.size() && block_.size <= kLargestKept) kept[depth] = std::move(block_);
}

void PartialSums::finish(const Threads& threads) const {
  if (parts_ == 1) return;
  const Index pieces = ceil_div(size_, 2048);
  threads.worth(8 * size_ * parts_).each(pieces, [&](Index i) {
    const Range piece = Range{0, size_}.part(i, pieces, 16);
    for (Index p = 1; p < parts_; ++p) {
      const float* terms = part(p);
      for (Index j = piece.first; j < piece.last; ++j) total_[j] += terms[j];
    }
  });
}

}  // namespace fnn
