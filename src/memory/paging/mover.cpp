#include "memory/paging/mover.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <deque>
#include <thread>

#include "base/files.hpp"
#include "memory/paging/attempts.hpp"

namespace moorage::paging {
namespace {

using gpu::Tier;

/// Copies that are queued in each direction, so that the link works while addresses are remapped.
constexpr std::size_t kFlightsEachWay = 4;
/// A copy can be queued behind one of the program's that waits for a launch which we hold up.
constexpr std::chrono::seconds kPatienceWithCopies{5};
/// Each look at a copy takes a lock of the driver that the program's launches need.
constexpr std::chrono::microseconds kBetweenLooks{10};

}  // namespace

void stop_for_lost_address(PageId address) {
  write_quietly(
      STDERR_FILENO,
      fmt::format(
          "moorage: the driver keeps refusing to map the page at {:#x} again, so the program "
          "cannot go on. Run it with --memory device.\n",
          address));
  std::_Exit(1);
}

class Mover::Batch {
 public:
  Batch(Mover& mover, pool::Pool::Pages& pages, const Moves& moves, const Orders& orders)
      : mover_{mover},
        pages_{pages},
        mapper_{pages.store.mapper()},
        orders_{orders},
        bytes_{pages.store.page_bytes()} {
    waiting_[Tier::device] = moves.in;
    waiting_[Tier::host] = moves.out;
  }

  Outcome run() {
    if (!orders_.is_all_unchanged) mapper_.forget_copies();
    reclaim_abandoned();
    for (auto last_progress = Clock::now();;) {
      // The driver's changes to a mapping wait behind queued copies, for up to a millisecond. So
      // the slowest, which maps a host page, comes straight after both copies have been queued.
      bool has_progressed = false;
      for (const Tier to : {Tier::device, Tier::host}) has_progressed |= lift_next(to);
      for (const Tier to : {Tier::host, Tier::device}) has_progressed |= land_next(to);
      if (has_progressed) {
        last_progress = Clock::now();
      } else if (flights_[Tier::host].empty() && flights_[Tier::device].empty()) {
        break;
      } else if (Clock::now() - last_progress > kPatienceWithCopies) {
        abandon_all();
      } else {
        std::this_thread::sleep_for(kBetweenLooks);
      }
    }
    if (!waiting_[Tier::host].empty()) note(Obstacle::full_host);
    if (!waiting_[Tier::device].empty()) note(Obstacle::full_device);
    return outcome_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void note(Obstacle obstacle) {
    if (outcome_.obstacle == Obstacle::none) outcome_.obstacle = obstacle;
  }
  void stop(Obstacle obstacle) {
    note(obstacle);
    waiting_ = {};
  }

  /// Starts the next page on its way. False if there is none, or nowhere for it to go yet.
  bool lift_next(Tier to) {
    std::span<const PageId>& waiting = waiting_[to];
    if (waiting.empty() || flights_[to].size() == kFlightsEachWay) return false;
    const pool::Page* page = pages_.store.table().find(waiting.front());
    if (page == nullptr || page->tier == to || page->pins > 0 ||
        (page->is_split && !orders_.is_standstill())) {
      waiting = waiting.subspan(1);
      return true;
    }
    if (page->is_split) return move_split(page->tier, to);
    // Asking the driver is slow, and the other direction is about to free a page.
    const Tier from = page->tier;
    if (mapper_.spare_bytes(to) == 0 && (is_short_[to] || !flights_[from].empty())) return false;

    std::optional<gpu::PageHandle> target;
    if (to == Tier::host) target = mapper_.take_copy_of(waiting.front());
    const bool is_clean = target.has_value();
    const bool is_lifted = attempt([&] {
      if (!is_clean) target = mapper_.take_spare(to);
      is_short_[to] = is_short_[to] || !target;
      return target && lift({waiting.front(), *page, {to, *target}, nullptr, is_clean});
    });
    if (is_lifted) {
      waiting = waiting.subspan(1);
    } else if (target || !is_short_[to]) {
      if (target) mapper_.put_spare(to, *target);
      stop(Obstacle::driver);
    }
    return is_lifted;
  }

  /// Moves the next page at once. False if there is no room for it yet.
  bool move_split(Tier from, Tier to) {
    const PageId page = waiting_[to].front();
    const std::vector<Extent> parts = pages_.store.table().parts().within({page, page + bytes_});
    const auto has_room = [&] {
      return mover_.pool_.budget().room(to, pool::kSmallestPage) >= total_size(parts);
    };
    const auto make_room = [&] {
      mapper_.release_spares(to, excess(mapper_.spare_bytes(to), bytes_));
      return has_room();
    };
    if (!attempt(has_room) && !attempt(make_room)) return false;
    if (!mover_.rebuild(pages_, page, parts, to)) {
      note(to == Tier::host ? Obstacle::full_host : Obstacle::full_device);
      waiting_[to] = {};
      return false;
    }
    outcome_.bytes += total_size(parts);
    is_short_[from] = false;
    waiting_[to] = waiting_[to].subspan(1);
    return true;
  }

  /// If it fails or throws, nothing has changed.
  bool lift(Flight flight) {
    const auto source = mapper_.second_address(flight.from.handle);
    const auto target = mapper_.second_address(flight.to.handle);
    if (!source || !target) return false;
    auto copied = std::make_unique<gpu::Event>(gpu::Device::Scope::context());
    gpu::CopyStream& stream = *mover_.streams_[flight.to.tier];
    CUstream handle = stream.handle();
    gpu::unmap_page(flight.address, bytes_);

    // Asked only now: until the address was unmapped, a new block there could have been written.
    if (!flight.is_clean &&
        !pages_.reclaimer.is_dead({flight.address, flight.address + bytes_}, orders_.finished)) {
      const auto copy = [&] {
        stream.copy(*target, *source, bytes_);
        return true;
      };
      if (!attempt(copy)) {
        restore(flight);
        return false;
      }
      const auto mark = [&] {
        copied->record_on(handle);
        return true;
      };
      if (!insist(mark)) stop_for_lost_address(flight.address);
      flight.copied = std::move(copied);
    }
    flights_[flight.to.tier].push_back(std::move(flight));
    return true;
  }

  bool land_next(Tier to) {
    std::deque<Flight>& flights = flights_[to];
    if (flights.empty() || !has_arrived(flights.front())) return false;
    const Flight flight = std::move(flights.front());
    flights.pop_front();
    if (attach(flight.address, flight.to.handle)) {
      pages_.store.replace(flight.address, flight.to, flight.copied != nullptr);
      outcome_.bytes += bytes_;
      pool::PagingCounters& counters = mover_.pool_.paging_counters();
      if (flight.copied)
        (to == Tier::host ? counters.paged_out_bytes : counters.paged_in_bytes) += bytes_;
    } else {
      restore(flight);
      mapper_.put_spare(to, flight.to.handle);
      stop(Obstacle::driver);
    }
    if (orders_.landed) orders_.landed(flight.address);
    if (orders_.gives_back) gpu::if_possible([this] { mapper_.release_spares(Tier::device); });
    return true;
  }

  static bool has_arrived(const Flight& flight) {
    return !flight.copied || attempt([&] { return flight.copied->has_finished(); });
  }

  /// If it fails, the address is still unmapped.
  bool attach(PageId address, gpu::PageHandle page) {
    if (!attempt([&] { return gpu::map_page(address, bytes_, page); })) return false;
    if (attempt([&] { return gpu::grant_access(address, bytes_, mapper_.users()); })) return true;
    const auto unmap = [&] {
      gpu::unmap_page(address, bytes_);
      return true;
    };
    if (!insist(unmap)) stop_for_lost_address(address);
    return false;
  }

  void restore(const Flight& flight) {
    if (!insist([&] { return attach(flight.address, flight.from.handle); })) {
      stop_for_lost_address(flight.address);
    }
  }

  void abandon_all() {
    stop(Obstacle::endless_work);
    for (const Tier to : {Tier::host, Tier::device}) {
      for (; !flights_[to].empty(); flights_[to].pop_front()) {
        restore(flights_[to].front());
        mapper_.begin_copy(flights_[to].front().from.handle);
        mover_.abandoned_.push_back(std::move(flights_[to].front()));
      }
    }
  }

  void reclaim_abandoned() {
    mover_.abandoned_.remove_if([this](const Flight& flight) {
      if (!has_arrived(flight)) return false;
      mapper_.put_spare(flight.to.tier, flight.to.handle);
      mapper_.end_copy(flight.from.handle);
      return true;
    });
    if (!mover_.abandoned_.empty()) stop(Obstacle::endless_work);
  }

  Mover& mover_;
  pool::Pool::Pages& pages_;
  pool::PageMapper& mapper_;
  const Orders& orders_;
  const std::uint64_t bytes_;
  // All by where the pages go.
  pool::PerTier<std::span<const PageId>> waiting_;
  pool::PerTier<std::deque<Flight>> flights_;
  pool::PerTier<bool> is_short_;  ///< The budget or the driver has refused a page.
  Outcome outcome_;
};

Mover::Mover(pool::Pool& pool) : pool_{pool} {
  for (auto& stream : streams_.values) stream = std::make_unique<gpu::CopyStream>();
}

Outcome Mover::move(pool::Pool::Pages& pages, const Moves& moves, const Orders& orders) {
  return Batch{*this, pages, moves, orders}.run();
}

double Mover::measure_link(pool::Pool::Pages& pages) {
  pool::PageMapper& mapper = pages.store.mapper();
  std::vector<PageId> on_device = pages.store.table().unpinned(Tier::device);
  std::erase_if(on_device, [&](PageId page) { return pages.store.table().at(page).is_split; });
  const std::uint64_t bytes = pages.store.page_bytes();
  if (on_device.empty()) return 0;
  gpu::CopyStream& stream = *streams_[Tier::host];
  CUstream handle = stream.handle();  // A full GPU may refuse it, and then nothing must have begun.
  gpu::Event start{gpu::Device::Scope::context(), gpu::Event::Clock::with};
  auto end = std::make_unique<gpu::Event>(gpu::Device::Scope::context(), gpu::Event::Clock::with);
  const pool::Page from = pages.store.table().at(on_device.front());
  const auto source = mapper.second_address(from.handle);
  const auto spare = source ? mapper.take_spare(Tier::host) : std::nullopt;
  if (!spare) return 0;

  // The first copy hides the time that it takes to queue the second.
  const bool is_queued = attempt([&] {
    const auto target = mapper.second_address(*spare);
    if (!target) return false;
    stream.copy(*target, *source, bytes);
    start.record_on(handle);
    stream.copy(*target, *source, bytes);
    return true;
  });
  const auto mark = [&] {
    end->record_on(handle);
    return true;
  };
  if (!insist(mark)) stop_for_lost_address(on_device.front());
  const auto deadline = std::chrono::steady_clock::now() + kPatienceWithCopies;
  while (!attempt([&] { return end->has_finished(); })) {
    if (std::chrono::steady_clock::now() > deadline) {
      mapper.begin_copy(from.handle);
      abandoned_.push_back({on_device.front(), from, {Tier::host, *spare}, std::move(end)});
      return 0;
    }
    std::this_thread::yield();
  }
  mapper.put_spare(Tier::host, *spare);
  const double seconds = is_queued ? end->seconds_since(start) : 0;
  return seconds > 0 ? static_cast<double>(bytes) / seconds : 0;
}

}  // namespace moorage::paging
