#pragma once

#include "pool/page_mapper.hpp"
#include "pool/page_store.hpp"
#include "pool/window.hpp"

namespace moorage::pool {

/// Pages in one range of virtual memory. Any idle page can be moved to where a block needs it, so
/// free memory is never too scattered to use.
class MappedStore final : public PageStore {
 public:
  MappedStore(const Device& device, const PoolSettings& settings, StoreCounters& counters);

  std::optional<std::vector<Extent>> take(const std::vector<Extent>& edges, std::uint64_t size,
                                          Reach reach) override;
  void give_back(Extent pages) override;
  void release(std::uint64_t keep_bytes, std::uint64_t least_bytes) override;
  [[nodiscard]] bool remaps() const override { return true; }

  [[nodiscard]] std::uint64_t room() const override { return mapper_.room(Tier::device); }
  [[nodiscard]] std::uint64_t available(std::uint64_t freed) const override {
    return room() + idle_[Tier::device].bytes() + freed;
  }
  [[nodiscard]] bool spills() const override { return mapper_.host_limit() > 0; }
  [[nodiscard]] std::vector<Extent> idle() const override;

  void allow_peer(int ordinal) override { mapper_.allow_peer(ordinal); }
  [[nodiscard]] BlockPages pages_of(Extent block) const override;

 private:
  [[nodiscard]] bool back(Extent pages, std::uint64_t missing_bytes, Reach reach);
  [[nodiscard]] bool back_from(Tier tier, Extent pages);
  [[nodiscard]] std::vector<Extent> donors(Tier tier, Extent outside) const;
  void unmap(const std::vector<Extent>& donors, Tier tier, std::uint64_t bytes);

  const Device& device_;
  StoreCounters& counters_;
  PageMapper mapper_;
  ExtentSet holes_;  ///< Addresses with no page behind them.
  PerTier<ExtentSet> idle_;
  bool overflow_announced_ = false;
};

}  // namespace moorage::pool
