#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "pool_access.hpp"

namespace moorage::torch_bridge {

/// PyTorch's private pools on one device, those of CUDA graphs and of `MemPool`, each an arena.
/// A `MemPool` with an allocator of its own, such as NCCL's, is "foreign": PyTorch's native
/// allocator serves it, because its memory has to come from there.
class PrivatePools {
 public:
  struct Route {
    moorage_arena arena = 0;
    bool foreign = false;
  };

  explicit PrivatePools(moorage_pool* pool) : pool_{pool} {}

  /// Where an allocation on `stream` by this thread belongs.
  Route route(cudaStream_t stream) {
    if (!routing_.load(std::memory_order_relaxed)) return {};
    const std::lock_guard lock{mutex_};
    for (auto rule = rules_.rbegin(); rule != rules_.rend(); ++rule) {
      if (rule->accepts(stream)) return rule->route;
    }
    return {};
  }

  [[nodiscard]] bool is_routing() const { return routing_; }

  void retain(c10::MempoolId_t id, bool foreign = false) {
    const std::lock_guard lock{mutex_};
    retain_locked(id, foreign);
  }

  void release(c10::MempoolId_t id) {
    const std::lock_guard lock{mutex_};
    Entry& entry = find(id);
    if (--entry.uses > 0) return;
    if (!entry.route.foreign) check(moorage_arena_close(pool_, entry.route.arena));
    entries_.erase(id);
  }

  void begin(c10::MempoolId_t id, std::function<bool(cudaStream_t)> accepts) {
    const std::lock_guard lock{mutex_};
    rules_.push_back({id, retain_locked(id, false).route, std::move(accepts)});
    routing_ = true;
  }

  void end(c10::MempoolId_t id) {
    const std::lock_guard lock{mutex_};
    const auto rule = std::find_if(rules_.rbegin(), rules_.rend(),
                                   [&](const Rule& other) { return other.id == id; });
    TORCH_CHECK(rule != rules_.rend(), "endAllocatePool: not currently recording to mempool_id");
    rules_.erase(std::next(rule).base());
    routing_ = !rules_.empty();
  }

  void lend_when_short(c10::MempoolId_t id, bool lends) {
    const std::lock_guard lock{mutex_};
    if (entries_.contains(id)) find(id).lends = lends;
  }

  std::vector<moorage_arena> lenders() {
    const std::lock_guard lock{mutex_};
    std::vector<moorage_arena> arenas;
    for (const auto& [id, entry] : entries_) {
      if (entry.lends && !entry.route.foreign) arenas.push_back(entry.route.arena);
    }
    return arenas;
  }

  /// No arena and not foreign, if the pool does not exist.
  Route route_of(c10::MempoolId_t id) {
    const std::lock_guard lock{mutex_};
    return entries_.contains(id) ? find(id).route : Route{};
  }

  int uses(c10::MempoolId_t id) {
    const std::lock_guard lock{mutex_};
    return entries_.contains(id) ? find(id).uses : 0;
  }

  /// Also for an arena that is closed, since its blocks may outlive it.
  c10::MempoolId_t id_of(moorage_arena arena) {
    if (arena == 0) return {0, 0};
    const std::lock_guard lock{mutex_};
    const auto entry = ids_.find(arena);
    return entry == ids_.end() ? c10::MempoolId_t{0, 0} : entry->second;
  }

 private:
  struct Entry {
    Route route;
    int uses = 0;
    bool lends = false;
  };
  struct Rule {
    c10::MempoolId_t id;
    Route route;
    std::function<bool(cudaStream_t)> accepts;
  };

  Entry& find(c10::MempoolId_t id) {
    const auto entry = entries_.find(id);
    TORCH_CHECK(entry != entries_.end(), "no private pool (", id.first, ", ", id.second, ")");
    return entry->second;
  }

  Entry& retain_locked(c10::MempoolId_t id, bool foreign) {
    if (!entries_.contains(id)) {
      Route route{.foreign = foreign};
      if (!foreign) {
        check(moorage_arena_open(pool_, &route.arena));
        ids_.emplace(route.arena, id);
      }
      entries_.emplace(id, Entry{route});
    }
    Entry& entry = find(id);
    ++entry.uses;
    return entry;
  }

  moorage_pool* pool_;
  std::atomic<bool> routing_{false};
  std::mutex mutex_;
  std::map<c10::MempoolId_t, Entry> entries_;
  std::map<moorage_arena, c10::MempoolId_t> ids_;
  std::vector<Rule> rules_;  ///< The newest wins.
};

}  // namespace moorage::torch_bridge
