#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace moorage::testing {

/// What the libraries' own allocators promise, kept apart from any pool. Live blocks do not
/// overlap. Memory that queued work uses is handed out again only on its block's own stream, and
/// then only if the allocator was not told of that work. A graph's memory stays its own.
/// Thread-safe.
class Oracle {
 public:
  /// Whose memory a block is: a stream's, perhaps within an arena. Streams have numbers that are
  /// never used twice.
  struct Home {
    std::uint64_t stream = 0;  ///< Zero for a block of every stream.
    std::uint64_t arena = 0;

    bool operator==(const Home&) const = default;
  };
  struct Block {
    std::uint64_t start = 0;
    std::uint64_t end = 0;
    Home home;

    [[nodiscard]] bool overlaps(const Block& other) const {
      return start < other.end && other.start < end;
    }
  };
  /// A graph is busy until the simulator has counted each of its steps for each launch.
  struct Graph {
    std::vector<Block> blocks;
    std::uint64_t launches = 0;
    std::uint64_t runs = 0;
    bool exists = true;
  };

  void allocated(const Block& block) {
    const std::lock_guard lock{mutex_};
    const auto after = live_.lower_bound(block.end);
    ASSERT_FALSE(after != live_.begin() && std::prev(after)->second.overlaps(block))
        << "two live blocks overlap";
    live_.emplace(block.start, block);
    uses_.remove_if([](Use& use) { return count(use.runs) > 0; });
    for (const Use& use : uses_) {
      const bool is_own = use.block.home == block.home && block.home.stream != 0;
      ASSERT_TRUE(!use.block.overlaps(block) || (is_own && !use.is_known))
          << "stream " << block.home.stream << " got memory of stream " << use.block.home.stream
          << " that queued work still uses";
    }
    graphs_.remove_if([](const auto& graph) {
      return !graph->exists && count(graph->runs) == graph->launches * graph->blocks.size();
    });
    for (const auto& graph : graphs_) {
      for (const Block& used : graph->blocks) {
        ASSERT_TRUE(!used.overlaps(block) || used.home == block.home) << "a graph lost its memory";
      }
    }
  }

  void freed(const Block& block) {
    const std::lock_guard lock{mutex_};
    live_.erase(block.start);
  }

  [[nodiscard]] bool is_live(std::uint64_t start) {
    const std::lock_guard lock{mutex_};
    return live_.contains(start);
  }

  /// Returns what the simulator must count up when the work has run. `is_known` if it is on
  /// another stream than the block's own, and the allocator is told.
  [[nodiscard]] std::uint64_t* will_use(const Block& block, bool is_known) {
    const std::lock_guard lock{mutex_};
    return &uses_.emplace_back(Use{block, is_known}).runs;
  }

  [[nodiscard]] std::shared_ptr<Graph> new_graph() {
    const std::lock_guard lock{mutex_};
    return graphs_.emplace_back(std::make_shared<Graph>());
  }
  template <typename Change>
  void change_graphs(Change change) {
    const std::lock_guard lock{mutex_};
    change();
  }

 private:
  struct Use {
    Block block;
    bool is_known = false;
    std::uint64_t runs = 0;
  };

  static std::uint64_t count(std::uint64_t& runs) { return std::atomic_ref{runs}.load(); }

  std::mutex mutex_;
  std::map<std::uint64_t, Block> live_;
  std::list<Use> uses_;
  std::list<std::shared_ptr<Graph>> graphs_;
};

}  // namespace moorage::testing
