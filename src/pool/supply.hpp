#pragma once

#include <memory>
#include <optional>

#include "pool/lane_table.hpp"
#include "pool/page_store.hpp"
#include "pool/waiting_room.hpp"

namespace moorage::pool {

/// Moves pages between the driver, the idle store and the lanes: everything that happens when a
/// lane cannot serve a request by itself. Every call needs the pool's mutex and a Device::Scope,
/// and no lane locked.
class Supply {
 public:
  struct Counters : StoreCounters {
    std::atomic<std::uint64_t> waits{0};
  };

  Supply(const Device& device, const PoolSettings& settings, LaneTable& lanes, Ledger& ledger,
         Counters& counters);
  Supply(const Supply&) = delete;
  Supply& operator=(const Supply&) = delete;
  ~Supply();

  struct Found {
    Lane* lane = nullptr;
    Range* range = nullptr;  ///< Taken from the lane's heap; null if there is no memory.
  };
  /// `stream` is that of `lane`, as the caller names it.
  [[nodiscard]] Found find(Lane& lane, std::uint64_t size, CUstream stream);
  /// Takes exactly `extent` from the lane, once streams have finished with it; or null.
  [[nodiscard]] Range* claim(Lane& lane, Extent extent);

  /// Takes `bytes` from the driver ahead of need. False if there is no room.
  [[nodiscard]] bool stock(std::uint64_t bytes);
  /// Returns pages to the driver until at most `keep_bytes` are held, if that many are idle.
  /// Where they go back only in large pieces, it stops short rather than pass `least_bytes`.
  void shrink(std::uint64_t keep_bytes, std::uint64_t least_bytes);
  [[nodiscard]] std::uint64_t available();

  [[nodiscard]] PageStore& store() { return *store_; }
  [[nodiscard]] WaitingRoom& waiting_room() { return waiting_room_; }

 private:
  /// What reclaiming may cost, in rising order.
  enum class Patience : std::uint8_t {
    spare,       ///< Finished pages that their lanes will not miss. No waiting.
    finished,    ///< All finished pages. No waiting.
    own_stream,  ///< Waits for the asker's stream.
    any_stream,
    device,  ///< Synchronises the device, for memory that no event covers.
  };
  struct Asker {
    const Lane* lane = nullptr;
    CUstream stream = nullptr;
    std::uint64_t size = 0;
  };

  [[nodiscard]] Range* find_on_device(Lane& lane, const Asker& asker);
  [[nodiscard]] Range* place(Lane& lane, std::uint64_t size, Reach reach);
  /// True if anything became free.
  bool reclaim(Patience patience, const Asker& asker);
  bool reclaim_after_device(const Asker& asker);
  bool reclaim_from(Lane& lane, Patience patience, const Asker& asker);
  bool give_back(const std::vector<Extent>& pages);
  [[nodiscard]] std::uint64_t abandoned_bytes(const Lane& asker) const;
  [[nodiscard]] std::uint64_t reserve_of(Lane& lane, const Asker& asker) const;
  bool synchronize_device(const Asker& asker);
  [[nodiscard]] RangeHeap::FreePages free_pages(Lane& lane) const;

  LaneTable& lanes_;
  Ledger& ledger_;
  Counters& counters_;
  std::uint64_t capacity_;  ///< Device bytes.
  std::unique_ptr<PageStore> store_;
  WaitingRoom waiting_room_;
};

}  // namespace moorage::pool
