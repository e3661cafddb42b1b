// The very draws of `jax.random.bernoulli` under Threefry-2x32, whose rounds XLA keeps in a loop.
#include "kernels.h"
#include "vector.h"

namespace fnn {
namespace {

using Flags = std::int8_t __attribute__((vector_size(kLanes)));

constexpr std::uint32_t kParity = 0x1BD11BDA;
constexpr std::array<std::array<int, 4>, 2> kTurns = {{{13, 15, 26, 6}, {17, 29, 16, 24}}};
constexpr Index kTaskSize = 1 << 16;

// The two words of the cipher of (0, counter), joined as JAX joins them.
FNN_INLINE Bits random_bits(const std::array<std::uint32_t, 3>& keys, Bits counter) {
  Bits first = Bits{} + keys[0], second = counter + keys[1];
  FNN_UNROLL
  for (std::uint32_t group = 1; group <= 5; ++group) {
    FNN_UNROLL
    for (const int turn : kTurns[(group - 1) % 2]) {
      first += second;
      second = (second << turn | second >> (32 - turn)) ^ first;
    }
    first += keys[group % 3];
    second += keys[(group + 1) % 3] + group;
  }
  return first ^ second;
}

}  // namespace

void bernoulli(const Threads& threads, const std::uint32_t* key, Index threshold, Index count,
               bool* drawn) {
  const std::array<std::uint32_t, 3> keys = {key[0], key[1], key[0] ^ key[1] ^ kParity};
  Bits order{};
  for (std::uint32_t i = 0; i < kLanes; ++i) order[i] = i;
  threads.each(ceil_div(count, kTaskSize), [&](Index task) {
    const Index last = std::min((task + 1) * kTaskSize, count);
    for (Index i = task * kTaskSize; i < last; i += kLanes) {
      const Bits bits = random_bits(keys, order + static_cast<std::uint32_t>(i));
      const Ints below = reinterpret_cast<Ints>(bits >> 9) < static_cast<std::int32_t>(threshold);
      const Flags flags = __builtin_convertvector(-below, Flags);
      if (i + kLanes <= last) {
        std::memcpy(drawn + i, &flags, kLanes);
      } else {
        for (Index lane = 0; i + lane < last; ++lane) drawn[i + lane] = flags[lane] != 0;
      }
    }
  });
}

}  // namespace fnn
