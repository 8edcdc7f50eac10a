#pragma once

#include <list>
#include <map>
#include <vector>

#include "base/mutex.hpp"
#include "memory/pool/pool.hpp"
#include "runtime/ipc/holder_link.hpp"
#include "runtime/ipc/tickets.hpp"

namespace moorage::peers {

/// The pages that this process offers to others through its holder. Thread-safe.
class Offers {
 public:
  /// The object is never destroyed.
  [[nodiscard]] static Offers& get();

  [[nodiscard]] bool is_own(const Ticket& ticket);

  // These two offer the pages of a pinned region until the pin is withdrawn, and give the same
  // answer each time. The first of them starts the holder.
  [[nodiscard]] Ticket offer_block(pool::PinId pin, const pool::Region& region,
                                   pool::BlockPages pages);
  /// With the ticket that all the regions in the same pages have in common. Its importers keep only
  /// the last of those regions from being reused: they count on the exporter to keep the others.
  [[nodiscard]] moorage_pages offer_pages(pool::PinId pin, const pool::Region& region,
                                          pool::BlockPages pages);

  /// As `pool::RoomProvider::withdraw_exports`.
  [[nodiscard]] std::vector<pool::PinId> withdraw(std::vector<pool::PinId> pins);
  void withdraw_all_of(const pool::Pool& owner);

 private:
  /// Neighbouring pages. They stay where they are, because a pinned region has a part of each.
  struct Run {
    pool::Pool* owner = nullptr;
    pool::BlockPages pages;
    std::size_t pins = 0;
    std::size_t tokens = 0;    ///< While there are any, the holder has the pages,
    std::uint64_t number = 0;  ///< under this number.
    std::optional<Secret> common_token;
    bool was_asked_to_keep = false;
    /// Empty, or one for each page, for processes that take them by their numbers.
    std::list<Unforked> kept;
    std::vector<int> numbers;
  };
  using Runs = std::map<std::pair<std::uint64_t, std::uint64_t>, Run>;  ///< By start and end.
  struct Grant {
    Runs::iterator run;
    std::optional<Secret> token;
    /// It was offered through a holder that is lost, so nobody can tell who has it open.
    bool is_untraceable = false;
  };
  struct Withdrawn {
    const pool::Pool* owner = nullptr;
    std::size_t open_tokens = 0;
  };

  // These need the mutex.
  Grant& grant_for(pool::PinId pin, const pool::Region& region, pool::BlockPages pages);
  void replace_holder();
  [[nodiscard]] Ticket ticket_for(Run& run, std::optional<Secret>& token);
  void hand_over(const Run& run);
  static void keep_descriptors(Run& run);
  void end_grant(pool::PinId pin, const Grant& grant);
  void review();

  /// A page's handle is used only under this, so that the block cannot be freed and its pages
  /// released meanwhile.
  Mutex<Rank::exports> mutex_;
  std::unique_ptr<HolderLink> holder_;
  Runs runs_;
  std::uint64_t last_run_ = 0;
  std::map<pool::PinId, Grant> grants_;
  std::map<Secret, pool::PinId> awaited_;  ///< Withdrawn tokens that may still be open.
  std::map<pool::PinId, Withdrawn> withdrawn_;
};

}  // namespace moorage::peers
