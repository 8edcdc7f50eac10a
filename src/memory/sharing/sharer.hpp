#pragma once

#include <optional>

#include "memory/sharing/chores.hpp"
#include "memory/sharing/membership.hpp"
#include "memory/sharing/queue.hpp"

namespace moorage::peers {

/// A started shared pool's dealings with other processes: what it asks of them, and the thread
/// that keeps its card fresh and takes requests for it. Thread-safe, and never destroyed.
class Sharer {
 public:
  /// `pool_size` is in bytes. A state directory that cannot be used only leaves it alone.
  Sharer(pool::Pool& pool, std::uint64_t pool_size, const SharingSettings& settings);

  // As `pool::RoomProvider` describes them.
  pool::Lent borrow(std::uint64_t bytes);
  bool borrow_in_parts(std::uint64_t bytes);
  void in_turn(const std::function<void()>& fetch);
  bool claim_host(std::uint64_t bytes);
  void clear_host(std::uint64_t bytes) { borrower_.clear_host(bytes); }
  void release_host(std::uint64_t bytes) { card_.release_host(bytes); }
  [[nodiscard]] std::uint64_t promised_host_bytes() { return card_.loans().promised(); }
  void held_changed() { card_.note_held(pool_.budget()); }
  /// A pool that does not overflow has served a request while it has host pages.
  void placed_on_host();

  /// As `Queue::restore_if_room`. It makes no driver call, and does not wait for the pool.
  void restore_if_room(std::uint64_t bytes, const std::function<std::uint64_t()>& free_bytes,
                       const std::function<void()>& restore);

  /// As `status::PoolFigures::turn`.
  [[nodiscard]] std::string_view turn_now();
  [[nodiscard]] Priority priority() const { return settings_.priority; }

  /// The driver has failed a call for lack of `bytes`, which is zero if they are not known. Asks
  /// the neighbours for what the GPU still lacks. True if it may have more room now. `own` is null
  /// if the process has no started pool on that GPU.
  static bool borrow_for_driver(Sharer* own, int device, std::uint64_t bytes);

 private:
  void run() noexcept;
  void accept_calls(int listener);
  [[nodiscard]] Answer perform(const PeerRequest& request);
  [[nodiscard]] Answer perform_for_member(PeerRequest request, uid_t member);
  [[nodiscard]] std::optional<std::uint64_t> room();
  [[nodiscard]] Answer obey(const PeerRequest& request);
  Holdings show();
  pool::Lent borrow_now(std::uint64_t bytes, bool can_page);
  bool borrow_for_driver(std::uint64_t bytes);
  /// If it `is_coming_home`, the room is for pages that will leave the host.
  pool::Lent ask(Borrower::Need need, bool is_coming_home = false);
  [[nodiscard]] std::uint64_t host_room_for(std::uint64_t bytes, bool is_coming_home);
  [[nodiscard]] std::uint64_t unused_promise();

  pool::Pool& pool_;
  const SharingSettings settings_;
  OwnCard& card_ = own_card(pool_.ordinal());
  Activity activity_{pool_};
  Borrower borrower_;
  Lender lender_{pool_, card_, activity_, borrower_,
                 std::chrono::round<Clock::duration>(settings_.turn)};
  Queue queue_{pool_.device().uuid(), card_, activity_, lender_};
  Chores chores_{
      pool_, settings_, card_, activity_, borrower_, lender_, [this](std::uint64_t bytes) {
        return ask({.bytes = bytes, .can_page = true}, true) != pool::Lent::nothing;
      }};

  std::atomic<unsigned> calls_{0};
  std::atomic<std::uint64_t> asked_by_members_{0};  ///< The bytes of their requests under way.
  std::optional<Membership> membership_;
};

}  // namespace moorage::peers
