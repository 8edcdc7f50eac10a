#include <fmt/core.h>

#include <array>
#include <atomic>
#include <deque>
#include <random>
#include <thread>
#include <utility>

#include "base/bytes.hpp"
#include "measurements.hpp"

namespace moorage::bench {
namespace {

struct Block {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  CUstream stream = nullptr;
};

/// Carries blocks from one thread to one other.
class Mailbox {
 public:
  bool put(const Block& block) {
    const std::size_t tail = tail_.load(std::memory_order_relaxed);
    if (tail - head_.load(std::memory_order_acquire) == slots_.size()) return false;
    slots_[tail % slots_.size()] = block;
    tail_.store(tail + 1, std::memory_order_release);
    return true;
  }

  Block take() {
    const std::size_t head = head_.load(std::memory_order_relaxed);
    if (head == tail_.load(std::memory_order_acquire)) return {};
    const Block block = slots_[head % slots_.size()];
    head_.store(head + 1, std::memory_order_release);
    return block;
  }

 private:
  std::array<Block, 64> slots_;
  alignas(64) std::atomic<std::size_t> head_{0};
  alignas(64) std::atomic<std::size_t> tail_{0};
};

/// Keeps 64 blocks of 4 KiB to 1 MiB on its own stream, and replaces one at random, over and over.
class Worker {
 public:
  Worker(Contender& contender, CUstream stream, unsigned seed)
      : contender_{contender}, stream_{stream}, random_{seed} {}

  /// With a `neighbour`, that thread frees our blocks.
  void run(Clock::time_point until, Worker* neighbour) {
    operations = 0;
    samples.clear();
    while (Clock::now() < until) {
      for (int i = 0; i < 61; ++i) replace(neighbour, i == 0);
    }
  }

  void free_all() {
    for (Block& block : live_) give(std::exchange(block, {}), false);
    for (Block block = mailbox_.take(); block.pointer != nullptr; block = mailbox_.take())
      give(block, false);
  }

  std::uint64_t operations = 0;
  std::vector<double> samples;  ///< Nanoseconds of single calls, with the clock's own cost.

 private:
  void replace(Worker* neighbour, bool sampled) {
    Block& slot = live_[random_() % live_.size()];
    if (neighbour == nullptr || slot.pointer == nullptr || !neighbour->mailbox_.put(slot))
      give(slot, sampled);
    if (neighbour != nullptr) give(mailbox_.take(), sampled);
    slot = {nullptr, 4_KiB + random_() % (1_MiB - 4_KiB), stream_};
    count(sampled, [&] { slot.pointer = contender_.allocate(slot.bytes, stream_); });
    if (slot.pointer == nullptr) throw std::bad_alloc{};
  }

  void give(const Block& block, bool sampled) {
    if (block.pointer == nullptr) return;
    count(sampled, [&] { contender_.free(block.pointer, block.bytes, block.stream); });
  }

  template <typename Call>
  void count(bool sampled, Call call) {
    ++operations;
    const auto start = sampled ? Clock::now() : Clock::time_point{};
    call();
    if (sampled) samples.push_back(nanoseconds_since(start));
  }

  Contender& contender_;
  CUstream stream_;
  std::minstd_rand random_;
  std::array<Block, 64> live_{};
  Mailbox mailbox_;
};

}  // namespace

void measure_threads(std::string_view variant, unsigned count, bool frees_elsewhere) {
  using namespace std::chrono_literals;
  const auto contender = make_contender(variant, 8_GiB);
  const std::vector<CUstream> streams = streams_for(*contender, count + 1);
  std::deque<Worker> workers;
  for (unsigned i = 0; i < count; ++i) workers.emplace_back(*contender, streams[i + 1], i + 1);

  double elapsed = 0;
  for (const auto length : {150ms, 300ms}) {  // The first round warms up.
    const auto start = Clock::now();
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (unsigned i = 0; i < count; ++i) {
      threads.emplace_back([&, i] {
        enter_context();
        workers[i].run(start + length, frees_elsewhere ? &workers[(i + 1) % count] : nullptr);
      });
    }
    threads.clear();
    elapsed = nanoseconds_since(start);
  }

  std::uint64_t operations = 0;
  std::vector<double> samples;
  for (Worker& worker : workers) {
    operations += worker.operations;
    samples.insert(samples.end(), worker.samples.begin(), worker.samples.end());
    worker.free_all();
  }
  fmt::print(R"({{"million_per_second": {:.2f}, "p99_ns": {:.0f}}})"
             "\n",
             static_cast<double>(operations) / elapsed * 1000, quantile(samples, 0.99));
}

}  // namespace moorage::bench
