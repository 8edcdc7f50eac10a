#pragma once

#include "memory/fit/window.hpp"
#include "memory/pages/address_space.hpp"
#include "memory/pages/page_mapper.hpp"
#include "memory/pages/page_store.hpp"

namespace moorage::pool {

/// For a pool that may hold `capacity` bytes, unless its GPU's smallest page is larger.
[[nodiscard]] std::uint64_t page_size_for(std::uint64_t capacity, bool has_pager);

/// Pages in virtual memory. Any idle page can be moved to where a block needs it, so free memory is
/// never too scattered to use.
class MappedStore final : public PageStore {
 public:
  MappedStore(const gpu::Device& device, Budget& budget, bool has_pager);

  std::optional<std::vector<Extent>> take(const std::vector<Extent>& edges, std::uint64_t size,
                                          Reach reach) override;
  void give_back(Extent pages) override;
  void release(std::uint64_t keep_bytes, std::uint64_t least_bytes) override;

  [[nodiscard]] std::uint64_t room() const override { return mapper_.room(Tier::device); }
  [[nodiscard]] std::uint64_t available(const std::vector<Extent>& freed) const override;
  [[nodiscard]] std::uint64_t largest_small() const override { return 1_MiB; }
  [[nodiscard]] bool remaps() const override { return true; }
  [[nodiscard]] bool lacked_addresses() const override { return lacked_addresses_; }

  [[nodiscard]] bool survive_reset() override { return true; }
  void retire_address(std::uint64_t address) override {
    addresses_.holes().remove(table_.pages_around({address, address + 1}));
  }

  void allow_peer(int ordinal) override { mapper_.allow_peer(ordinal); }
  [[nodiscard]] BlockPages pages_of(Extent block) const override;

  // ---- For moving live pages

  [[nodiscard]] PageMapper& mapper() { return mapper_; }
  /// The caller has put `page` behind an address, idle or not. The one from before becomes a spare.
  void replace(std::uint64_t address, Page page, bool was_copied);
  /// The caller has put `parts`, which are new and not counted yet, in the place of a page that
  /// is not idle. The memory from before goes back to the driver.
  void replace(std::uint64_t address, Tier tier, const std::vector<Backing>& parts);
  /// Makes spares of the idle pages of a tier, up to `bytes` of them.
  void unmap_idle(Tier tier, std::uint64_t bytes) { unmap(donors(tier, {}), tier, bytes); }

 private:
  [[nodiscard]] std::optional<Window> window_for(const std::vector<Extent>& edges,
                                                 std::uint64_t size, Reach reach) const;
  [[nodiscard]] bool add_addresses(std::uint64_t size);
  [[nodiscard]] std::uint64_t obtainable(Extent outside, Reach reach) const;
  [[nodiscard]] bool back(Tier tier, Extent pages);
  [[nodiscard]] std::vector<Extent> donors(Tier tier, Extent outside) const;
  void unmap(const std::vector<Extent>& donors, Tier tier, std::uint64_t bytes);
  void remove_idle_parts();
  [[nodiscard]] std::vector<Extent> idle_parts_on_device(Extent bounds) const;

  const gpu::Device& device_;
  AddressSpace addresses_;
  PageMapper mapper_;
  ExtentSet idle_parts_;  ///< Registered ones, and any that the driver failed to unmap.
  bool lacked_addresses_ = false;
};

}  // namespace moorage::pool
