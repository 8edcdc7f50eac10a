#include <fmt/core.h>

#include <random>

#include "base/bytes.hpp"
#include "measurements.hpp"

namespace moorage::bench {

/// Replaces blocks of up to 16 KiB in a well-shuffled heap of `count`. The victim is either any of
/// them, which mostly measures the CPU's cache misses, or one of a busy thousand spread among them.
void measure_scale(std::string_view variant, std::size_t count) {
  struct Block {
    void* pointer;
    std::size_t bytes;
  };
  const auto contender = make_contender(variant, 16_GiB);
  std::minstd_rand random{1};
  const auto fresh = [&] {
    const std::size_t bytes = 1 + random() % 16_KiB;
    void* pointer = contender->allocate(bytes, nullptr);
    if (pointer == nullptr) throw std::bad_alloc{};
    return Block{pointer, bytes};
  };
  std::vector<Block> blocks(count);
  std::ranges::generate(blocks, fresh);
  std::ranges::shuffle(blocks, random);

  const auto time_among = [&](std::size_t candidates) {
    constexpr int kPairs = 200'000;
    std::vector<double> times;
    // Victims are chosen ahead and fetched early: the caller's own misses are not the allocator's.
    std::vector<Block*> victims(kPairs + 8);
    for (int pass = 0; pass < 7; ++pass) {
      std::ranges::generate(victims, [&] { return &blocks[random() % candidates]; });
      const auto start = Clock::now();
      for (std::size_t i = 0; i < kPairs; ++i) {
        __builtin_prefetch(victims[i + 8]);
        contender->free(victims[i]->pointer, victims[i]->bytes, nullptr);
        *victims[i] = fresh();
      }
      times.push_back(nanoseconds_since(start) / (2 * kPairs));
    }
    return quantile(times, 0.5);
  };
  const double any = time_among(count);
  const double busy = time_among(std::min<std::size_t>(count, 1000));
  for (const Block& block : blocks) contender->free(block.pointer, block.bytes, nullptr);
  fmt::print(R"({{"any_ns": {:.1f}, "busy_ns": {:.1f}}})"
             "\n",
             any, busy);
}

}  // namespace moorage::bench
