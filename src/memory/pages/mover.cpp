#include "memory/pages/mover.hpp"

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>

#include "memory/pages/attempts.hpp"
#include "memory/pages/pieces.hpp"
#include "memory/pages/splitting.hpp"

namespace moorage::pages {
namespace {

static_assert(std::ranges::all_of(kTraits.values, &StoreTraits::kernels_reach),
              "the mover copies between mapped addresses, and maps each page that lands");

/// Copies that are queued in each direction, so that the link works while addresses are remapped.
constexpr std::size_t kFlightsEachWay = 4;
/// A copy can be queued behind one of the program's that waits for a launch which we hold up.
constexpr std::chrono::seconds kPatienceWithCopies{5};
/// Each look at a copy takes a lock of the driver that the program's launches need.
constexpr std::chrono::microseconds kBetweenLooks{10};

}  // namespace

class Mover::Batch {
 public:
  Batch(Mover& mover, const Moves& moves, const Orders& orders)
      : mover_{mover}, space_{mover.space_}, orders_{orders} {
    enlist(moves.in, Store::host, Store::device);
    enlist(moves.out, Store::device, Store::host);
  }

  Outcome run() {
    if (!orders_.is_all_unchanged) space_.forget_copies();
    reclaim_abandoned();
    for (auto last_progress = Clock::now();;) {
      // The driver's changes to a mapping wait behind queued copies, for up to a millisecond. So
      // the slowest, which maps a host page, comes straight after both copies have been queued.
      bool has_progressed = false;
      for (const Store to : {Store::device, Store::host}) has_progressed |= lift_next(to);
      for (const Store to : {Store::host, Store::device}) has_progressed |= land_next(to);
      if (has_progressed) {
        last_progress = Clock::now();
      } else if (std::ranges::all_of(routes_.values, &Route::is_still)) {
        break;
      } else if (Clock::now() - last_progress > kPatienceWithCopies) {
        abandon_all();
      } else {
        std::this_thread::sleep_for(kBetweenLooks);
      }
    }
    if (!routes_[Store::host].waiting.empty()) note(Obstacle::full_host);
    if (!routes_[Store::device].waiting.empty()) note(Obstacle::full_device);
    return outcome_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// What is bound for one store.
  struct Route {
    std::deque<Extent> waiting;
    RangeLock::Mark next;  ///< For the first that waits, while someone holds it still.
    std::deque<Flight> flights;
    bool is_short = false;  ///< The budget or the driver has refused memory there.

    [[nodiscard]] bool is_still() const { return flights.empty() && !next; }
  };

  void enlist(const std::vector<PageId>& pages, Store from, Store to) {
    for (const PageId page : pages) {
      if (!orders_.is_standstill() && !space_.table().is_whole(page)) continue;
      for (const Backing& one : space_.table().movable(page, from)) {
        routes_[to].waiting.push_back(one.extent);
      }
    }
  }

  void note(Obstacle obstacle) {
    if (outcome_.obstacle == Obstacle::none) outcome_.obstacle = obstacle;
  }
  void stop(Obstacle obstacle) {
    note(obstacle);
    for (Route& route : routes_.values) {
      route.waiting.clear();
      route.next.reset();
    }
  }

  /// Starts the next backing on its way. False if there is none, or it cannot go yet.
  bool lift_next(Store to) {
    Route& route = routes_[to];
    if (route.waiting.empty() || route.flights.size() == kFlightsEachWay) return false;
    const Extent extent = route.waiting.front();
    // To wait here could be a deadlock: whoever is ahead may be waiting for our other flights.
    if (!route.next) route.next = space_.marks().ask_to_take_off(extent);
    if (!route.next->is_granted) return false;
    RangeLock::Mark mark = std::move(route.next);
    const std::optional<Backing> from = space_.table().find(extent.start);
    if (!from || from->extent != extent || from->store == to || from->pins > 0) {
      route.waiting.pop_front();
      return true;
    }
    // Asking the driver is slow, and the other direction is about to free a page.
    if (space_.spare_bytes(to) == 0 && (route.is_short || !routes_[from->store].flights.empty())) {
      return false;
    }

    const bool is_page = extent.size() == space_.page_bytes();
    std::optional<Memory> target;
    if (to == Store::host && is_page) target = space_.take_spare(to, PageId{extent.start});
    const bool is_clean = target.has_value();
    bool is_full = false;
    const bool is_lifted = attempt([&] {
      if (!is_clean) target = space_.take(to, extent.size());
      is_full = !target;
      route.is_short = is_full || (route.is_short && is_page);
      return target && lift({std::move(mark), *from, *target, nullptr, is_clean});
    });
    if (is_lifted) {
      route.waiting.pop_front();
    } else if (!is_full) {
      if (target) space_.put(*target);
      stop(Obstacle::driver);
    }
    return is_lifted;
  }

  /// If it fails or throws, nothing has changed.
  bool lift(Flight flight) {
    const Backing& from = flight.from;
    const auto source = space_.second_address(from.memory());
    const auto target = space_.second_address(flight.to);
    if (!source || !target) return false;
    auto copied = std::make_unique<gpu::Event>(gpu::Device::Scope::context());
    gpu::CopyStream& stream = mover_.streams_[flight.to.store];
    CUstream handle = stream.handle();
    from.area->unmap(from);

    // Asked only now: until the address was unmapped, a new block there could have been written.
    if (!flight.is_clean && !from.area->is_dead(from.extent, orders_.finished)) {
      if (!attempt([&] { stream.copy(*target, *source, from.extent.size()); })) {
        restore(from);
        return false;
      }
      insist(from.extent.start, [&] { copied->record_on(handle); });
      flight.copied = std::move(copied);
    }
    routes_[flight.to.store].flights.push_back(std::move(flight));
    return true;
  }

  bool land_next(Store to) {
    std::deque<Flight>& flights = routes_[to].flights;
    if (flights.empty() || !has_arrived(flights.front())) return false;
    const Flight flight = std::move(flights.front());
    flights.pop_front();
    const Backing& from = flight.from;
    const Backing landed{from.extent, flight.to.handle, to, from.area};
    if (from.area->map(landed)) {
      space_.table().replace(from.extent, {&landed, 1});
      space_.put(from.memory(),
                 flight.copied ? std::optional{PageId{from.extent.start}} : std::nullopt);
      // What is no spare has gone back to the driver, which may have room again.
      if (!space_.can_be_spare(from.memory())) routes_[from.store].is_short = false;
      outcome_.bytes += flight.to.bytes;
      if (flight.copied) mover_.counters_.copied_to(to) += flight.to.bytes;
    } else {
      restore(from);
      space_.put(flight.to);
      stop(Obstacle::driver);
    }
    if (orders_.landed) orders_.landed(PageId{from.extent.start});
    if (orders_.gives_back) gpu::if_possible([this] { space_.release_spares(Store::device); });
    return true;
  }

  static bool has_arrived(const Flight& flight) {
    return !flight.copied || attempt([&] { return flight.copied->has_finished(); });
  }

  static void restore(const Backing& backing) {
    insist(backing.extent.start, [&] { return backing.area->map(backing); });
  }

  void abandon_all() {
    stop(Obstacle::endless_work);
    for (Route& route : routes_.values) {
      for (; !route.flights.empty(); route.flights.pop_front()) {
        restore(route.flights.front().from);
        mover_.abandon(std::move(route.flights.front()));
      }
    }
  }

  void reclaim_abandoned() {
    mover_.abandoned_.remove_if([this](const Flight& flight) {
      if (!has_arrived(flight)) return false;
      space_.set_being_read(flight.from.handle, false);
      space_.put(flight.to);
      return true;
    });
    if (!mover_.abandoned_.empty()) stop(Obstacle::endless_work);
  }

  Mover& mover_;
  Space& space_;
  const Orders& orders_;
  PerStore<Route> routes_;
  Outcome outcome_;
};

Outcome Mover::move(const Moves& moves, const Orders& orders) {
  check_may_wait_for<Rank::pool>();
  const std::uint64_t cut_bytes = orders.is_standstill() ? send_out_as_pages(moves.out) : 0;
  Outcome outcome = Batch{*this, moves, orders}.run();
  outcome.bytes += cut_bytes;
  return outcome;
}

/// As pages, large memory can come back in part, and its host memory is kept for the next time.
/// Gives the bytes that have moved. What fails here is left to move whole.
std::uint64_t Mover::send_out_as_pages(const std::vector<PageId>& pages) {
  std::uint64_t moved = 0;
  for (const PageId page : pages) {
    for (const Backing& large : space_.table().movable(page, Store::device)) {
      if (large.extent.size() <= space_.page_bytes()) continue;
      const RangeLock::Mark mark = space_.marks().take_off(large.extent);
      const std::optional<Backing> now = space_.table().find(large.extent.start);
      if (!now || now->extent != large.extent || now->store != Store::device || now->pins > 0 ||
          !now->area->may_cut(*now)) {
        continue;
      }
      if (recut(space_, {&*now, 1}, space_.page_bytes(), Store::host, streams_[Store::host])) {
        moved += large.extent.size();
      }
    }
  }
  counters_.copied_to(Store::host) += moved;
  return moved;
}

void Mover::join(Extent extent) {
  const RangeLock::Mark mark = space_.marks().take_off(extent);
  const std::vector<Backing> pieces = space_.table().backing_of(extent);
  if (pieces.size() < 2 || std::ranges::any_of(pieces, &Backing::pins)) return;
  const std::uint64_t on_host = total_size(space_.table().on_host(extent));
  for (const Store to : kStores) {
    if (!recut(space_, pieces, extent.size(), to, streams_[to])) continue;
    counters_.copied_to(to) += to == Store::host ? extent.size() - on_host : on_host;
    return;
  }
}

void Mover::abandon(Flight flight) {
  space_.set_being_read(flight.from.handle, true);
  flight.mark.reset();
  abandoned_.push_back(std::move(flight));
}

bool Mover::split(PageId page, const std::vector<Extent>& kept) {
  const std::uint64_t bytes = space_.page_bytes();
  const RangeLock::Mark mark = space_.marks().take_off(extent_of(page, bytes));
  const std::optional<Backing> whole = space_.table().find(start_of(page));
  if (!space_.table().is_whole(page) || whole->pins > 0) return false;
  const auto rebuild_in = [&](Store to) { return rebuild(space_, page, kept, to, streams_[to]); };
  const auto move_to = [&](Store to) {
    const bool has_moved = rebuild_in(to);
    if (has_moved) counters_.copied_to(to) += total_size(kept);
    return has_moved;
  };

  const Store store = whole->store;
  if (rebuild_in(store)) return true;
  const bool has_made_room = attempt([&] {
    whole->area->unmap_free(store, bytes);
    const bool has_spares = space_.spare_bytes(store) > 0;
    space_.release_spares(store);
    return has_spares;
  });
  if (has_made_room && rebuild_in(store)) return true;
  // A GPU with no room for both gets it once the whole page has gone.
  if (store == Store::host || space_.budget().allowed(Store::host) < total_size(kept) ||
      !move_to(Store::host)) {
    return false;
  }
  move_to(Store::device);
  return true;
}

double Mover::measure_link() {
  const PageTable& table = space_.table();
  const std::vector<PageId> on_device = table.unpinned(Store::device);
  const auto page =
      std::ranges::find_if(on_device, [&](PageId one) { return table.is_whole(one); });
  if (page == on_device.end()) return 0;
  const std::uint64_t bytes = space_.page_bytes();
  gpu::CopyStream& stream = streams_[Store::host];
  CUstream handle = stream.handle();  // A full GPU may refuse it, and then nothing must have begun.
  gpu::Event start{gpu::Device::Scope::context(), gpu::Event::Clock::with};
  auto end = std::make_unique<gpu::Event>(gpu::Device::Scope::context(), gpu::Event::Clock::with);
  RangeLock::Mark mark = space_.marks().take_off(extent_of(*page, bytes));
  const std::optional<Backing> from = table.find(start_of(*page));
  const auto source = table.is_whole(*page) ? space_.second_address(from->memory()) : std::nullopt;
  const auto spare = source ? space_.take(Store::host, bytes) : std::nullopt;
  if (!spare) return 0;

  // The first copy hides the time that it takes to queue the second.
  const bool is_queued = attempt([&] {
    const auto target = space_.second_address(*spare);
    if (!target) return false;
    stream.copy(*target, *source, bytes);
    start.record_on(handle);
    stream.copy(*target, *source, bytes);
    return true;
  });
  insist(start_of(*page), [&] { end->record_on(handle); });
  const auto deadline = std::chrono::steady_clock::now() + kPatienceWithCopies;
  while (!attempt([&] { return end->has_finished(); })) {
    if (std::chrono::steady_clock::now() > deadline) {
      abandon({std::move(mark), *from, *spare, std::move(end)});
      return 0;
    }
    std::this_thread::yield();
  }
  space_.put(*spare);
  const double seconds = is_queued ? end->seconds_since(start) : 0;
  return seconds > 0 ? static_cast<double>(bytes) / seconds : 0;
}

}  // namespace moorage::pages
