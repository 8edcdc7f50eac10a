#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "pool_access.hpp"

namespace moorage::torch_bridge {

/// Whether this PyTorch tells its allocator when a capture begins and ends.
template <typename Allocator = caching::CUDAAllocator>
constexpr bool kMarksCaptures = requires(Allocator& allocator) { allocator.markCaptureBegin(0); };

/// Whether its statistics have an entry for each private pool.
template <typename Stats = caching::DeviceStats>
constexpr bool kCountsPrivatePools =
    requires(Stats& stats) { stats.reserved_bytes_by_private_pools; };

/// PyTorch's private pools on one device, those of CUDA graphs and of `MemPool`, and where each
/// allocation belongs. A private pool is an arena, unless its memory has to come from PyTorch's
/// native allocator.
class PrivatePools {
 public:
  /// Where new blocks come from. A pool that has turned native keeps its arena, for the old ones.
  struct Route {
    moorage_arena arena = 0;
    bool native = false;
  };
  enum class Owner { graph, mem_pool, mem_pool_with_allocator };
  /// What the native allocator serves. Each includes those before it.
  enum class NativeShare { own_allocators, mem_pools, private_pools, everything };

  explicit PrivatePools(moorage_pool* pool) : pool_{pool} {}

  /// Where an allocation on `stream` by this thread belongs.
  Route route(cudaStream_t stream) {
    if (!has_detours_.load(std::memory_order_relaxed)) return {};
    const std::lock_guard lock{mutex_};
    for (auto rule = rules_.rbegin(); rule != rules_.rend(); ++rule) {
      if (rule->accepts(stream)) return route_locked(rule->id);
    }
    return route_locked({0, 0});
  }

  /// That of ordinary tensors, if the pool does not exist.
  Route route_of(c10::MempoolId_t id) {
    const std::lock_guard lock{mutex_};
    return route_locked(id);
  }

  /// True if that is more than it had.
  bool leave_to_native(NativeShare share) {
    const std::lock_guard lock{mutex_};
    if (share <= native_share_) return false;
    native_share_ = share;
    are_tensors_native_ = are_tensors_native_ || share == NativeShare::everything;
    note_detours();
    return true;
  }

  /// From now on the native allocator serves what is in no private pool.
  void leave_tensors_to_native() {
    const std::lock_guard lock{mutex_};
    are_tensors_native_ = true;
    note_detours();
  }

  void retain(c10::MempoolId_t id, Owner owner) {
    const std::lock_guard lock{mutex_};
    retain_locked(id, owner);
  }

  /// The idle bytes that a `MemPool` leaves to the pool, if this was its last use.
  std::size_t release(c10::MempoolId_t id) {
    const std::lock_guard lock{mutex_};
    const auto found = entries_.find(id);
    TORCH_CHECK(found != entries_.end(), "no private pool (", id.first, ", ", id.second, ")");
    if (--found->second.uses > 0) return 0;
    const Entry entry = entries_.extract(found).mapped();
    if (entry.arena == 0) return 0;
    const std::size_t idle_bytes = entry.owner == Owner::graph ? 0 : idle_bytes_in(entry.arena);
    check(moorage_arena_close(pool_, entry.arena));
    if (const auto bytes = reserved_.find(id); bytes != reserved_.end()) {
      for (auto& stat : bytes->second) stat.decrease(static_cast<std::size_t>(stat.current));
    }
    if (ids_.size() > most_ids_) forget_empty_arenas();
    return idle_bytes;
  }

  void begin(c10::MempoolId_t id, std::function<bool(cudaStream_t)> accepts) {
    const std::lock_guard lock{mutex_};
    retain_locked(id, Owner::graph);
    rules_.push_back({id, std::move(accepts)});
    note_detours();
  }

  void end(c10::MempoolId_t id) {
    const std::lock_guard lock{mutex_};
    const auto rule = std::find_if(rules_.rbegin(), rules_.rend(),
                                   [&](const Rule& other) { return other.id == id; });
    TORCH_CHECK(rule != rules_.rend(), "endAllocatePool: not currently recording to mempool_id");
    rules_.erase(std::next(rule).base());
    note_detours();
  }

  void count_captures(int change) { captures_ += change; }

  /// On any thread. A PyTorch that does not mark captures routes a `MemPool` in just the same way.
  [[nodiscard]] bool may_be_capturing() {
    const std::lock_guard lock{mutex_};
    return !rules_.empty() && (!kMarksCaptures<> || captures_ > 0);
  }

  void lend_when_short(c10::MempoolId_t id, bool lends) {
    const std::lock_guard lock{mutex_};
    if (entries_.contains(id)) entries_.at(id).lends = lends;
  }

  std::vector<moorage_arena> lenders() {
    const std::lock_guard lock{mutex_};
    std::vector<moorage_arena> arenas;
    for (const auto& [id, entry] : entries_) {
      if (entry.lends && entry.arena != 0) arenas.push_back(entry.arena);
    }
    return arenas;
  }

  int uses(c10::MempoolId_t id) {
    const std::lock_guard lock{mutex_};
    return entries_.contains(id) ? entries_.at(id).uses : 0;
  }

  /// Also for an arena that is closed, since its blocks may outlive it.
  c10::MempoolId_t id_of(moorage_arena arena) {
    if (arena == 0) return {0, 0};
    const std::lock_guard lock{mutex_};
    const auto entry = ids_.find(arena);
    return entry == ids_.end() ? c10::MempoolId_t{0, 0} : entry->second;
  }

  void count_reserved(c10::MempoolId_t id, std::size_t bytes) {
    if (!kCountsPrivatePools<>) return;
    using Kind = c10::CachingAllocator::StatType;
    const std::lock_guard lock{mutex_};
    for (const Kind kind : {Kind::AGGREGATE, Kind::LARGE_POOL}) {
      reserved_[id][static_cast<std::size_t>(kind)].increase(bytes);
    }
  }

  /// Calls `visit(id, stats)` with the reserved bytes of each pool that has had an arena.
  template <typename Visit>
  void for_each_reserved(Visit visit) {
    const std::lock_guard lock{mutex_};
    for (auto& [id, stats] : reserved_) visit(id, stats);
  }

 private:
  static constexpr std::size_t kFewIds = 256;

  struct Entry {
    Owner owner = Owner::graph;
    moorage_arena arena = 0;
    int uses = 0;
    bool lends = false;
  };
  struct Rule {
    c10::MempoolId_t id;
    std::function<bool(cudaStream_t)> accepts;
  };

  [[nodiscard]] bool is_native(Owner owner) const {
    return owner == Owner::mem_pool_with_allocator || native_share_ >= NativeShare::private_pools ||
           (owner == Owner::mem_pool && native_share_ == NativeShare::mem_pools);
  }

  [[nodiscard]] Route route_locked(c10::MempoolId_t id) const {
    const auto found = entries_.find(id);
    if (found == entries_.end()) return {.native = are_tensors_native_};
    const Entry& entry = found->second;
    // A graph's pool never changes sides, because its checkpoints describe one allocator.
    return {entry.arena,
            entry.arena == 0 || (entry.owner != Owner::graph && is_native(entry.owner))};
  }

  void note_detours() { has_detours_ = !rules_.empty() || are_tensors_native_; }

  void retain_locked(c10::MempoolId_t id, Owner owner) {
    if (!entries_.contains(id)) {
      Entry entry{.owner = owner};
      if (!is_native(owner)) {
        check(moorage_arena_open(pool_, &entry.arena));
        ids_.emplace(entry.arena, id);
      }
      entries_.emplace(id, entry);
    }
    ++entries_.at(id).uses;
  }

  [[nodiscard]] std::size_t idle_bytes_in(moorage_arena arena) const {
    std::size_t bytes = 0;
    for (const moorage_block& block : blocks_of(pool_)) {
      if (block.arena == arena && block.state != MOORAGE_BLOCK_LIVE) bytes += block.bytes;
    }
    return bytes;
  }

  void forget_empty_arenas() {
    std::set<moorage_arena> in_use;
    for (const auto& [id, entry] : entries_) in_use.insert(entry.arena);
    for (const moorage_block& block : blocks_of(pool_)) {
      if (block.state != MOORAGE_BLOCK_FREE) in_use.insert(block.arena);
    }
    std::erase_if(ids_, [&](const auto& entry) { return !in_use.contains(entry.first); });
    most_ids_ = 2 * ids_.size() + kFewIds;
  }

  moorage_pool* pool_;
  std::atomic<bool> has_detours_{false};
  std::atomic<int> captures_{0};

  std::mutex mutex_;  ///< Taken before the pool's locks.
  NativeShare native_share_ = NativeShare::own_allocators;
  bool are_tensors_native_ = false;
  std::map<c10::MempoolId_t, Entry> entries_;
  std::vector<Rule> rules_;  ///< The newest wins.
  std::map<moorage_arena, c10::MempoolId_t> ids_;
  std::size_t most_ids_ = kFewIds;
  std::map<c10::MempoolId_t, c10::CachingAllocator::StatArray> reserved_;
};

}  // namespace moorage::torch_bridge
