// What a pool tells about itself: statistics, snapshots and shortages.
#include <algorithm>

#include "memory/pool/pool.hpp"

namespace moorage::pool {

moorage_stats Pool::stats() {
  const Meter::Figures total = meter_.figures(kAllClients);
  const pages::PagingFigures paging = paging_figures();
  moorage_stats stats{.live_bytes = total.live,
                      .peak_bytes = total.peak,
                      .held_bytes = budget_.taken(Store::device),
                      .peak_held_bytes = budget_.peak_on_device(),
                      .host_bytes = budget_.taken(Store::host),
                      .limit_bytes = budget_.limit(Store::device),
                      .failures = failures_,
                      .paged_in_bytes = paging.paged_in_bytes,
                      .paged_out_bytes = paging.paged_out_bytes,
                      .stalled_ns = paging.stalled_ns,
                      .asleep = paging.is_asleep ? 1U : 0U};
  if (!has_started()) return stats;
  const HeapCounters& counters = running_->heap.counters();
  stats.waiting_bytes = running_->reclaimer.waiting_room().bytes() + pins_.lingering_bytes;
  stats.page_bytes = running_->heap.page_bytes();
  stats.driver_takes = counters.takes;
  stats.driver_returns = counters.returns;
  stats.remapped_bytes = counters.remapped;
  stats.waits = running_->reclaimer.waits();
  return stats;
}

std::vector<moorage_client_stats> Pool::client_stats() {
  std::vector<moorage_client_stats> all;
  for (const Client& client : clients_.all()) {
    const Meter::Figures figures = meter_.figures(client.account);
    all.push_back({.name = client.name.c_str(),
                   .live_bytes = figures.live,
                   .peak_bytes = figures.peak,
                   .allocations = figures.allocations});
  }
  return all;
}

void Pool::reset_peaks() {
  meter_.reset_peaks();
  budget_.reset_peak();
}

std::uint64_t Pool::available() {
  const std::uint64_t homebound = homebound_bytes();
  const Session session{*this};
  PageHeap& heap = session.running.heap;
  const std::uint64_t stranded = session.running.reclaimer.rule().sees_no_capture()
                                     ? round_down(stranded_bytes(), heap.page_bytes())
                                     : 0;
  return excess(heap.available(session.running.reclaimer.reclaimable(false)) + stranded, homebound);
}

std::uint64_t Pool::live_host_bytes() {
  if (!has_started() || table().host_bytes() == 0) return 0;
  const Session session{*this};
  std::uint64_t free = total_size(session.running.heap.idle(Store::host));
  for (const Extent& pages : session.running.reclaimer.reclaimable(false)) {
    free += total_size(table().on_host(pages));
  }
  return excess(table().host_bytes(), free);
}

std::uint64_t Pool::homebound_bytes() {
  return paging_.is_asleep || budget_.limit(Store::host) == 0 ? live_host_bytes() : 0;
}

std::optional<std::uint64_t> Pool::available_at_start(std::uint64_t free_bytes,
                                                      std::uint64_t total_bytes) {
  const std::lock_guard lock{mutex_};
  if (has_started()) return std::nullopt;
  // In whole pages, or it would look like a leak beside a later figure.
  const bool pages_out = settings_.uses_host_pages();
  const std::uint64_t page = pages_out || settings_.memory == MOORAGE_MEMORY_DEVICE
                                 ? page_size_for(std::min(settings_.limit, total_bytes), pages_out)
                                 : kSmallestPage;
  return round_down(
      std::min(excess(free_bytes, Budget::headroom_for(settings_, total_bytes)), settings_.limit),
      page);
}

std::vector<RangeView> Pool::live_ranges() {
  std::vector<RangeView> ranges;
  const std::lock_guard lock{mutex_};
  for (Lane* lane : lanes_.in_use()) lane->append_ranges(ranges);
  std::erase_if(ranges, [](const RangeView& range) { return range.state != Range::State::live; });
  return ranges;
}

std::vector<moorage_block> Pool::blocks() {
  if (!has_started()) return {};
  std::vector<RangeView> ranges;
  {
    const std::lock_guard lock{mutex_};
    for (Lane* lane : lanes_.in_use()) lane->append_ranges(ranges);
    for (const auto& [key, entry] : running_->reclaimer.quarantine().all()) {
      ranges.push_back(
          {.extent = entry.pages.extent, .stream = entry.stream, .arena = key.arena()});
    }
    for (const Extent& idle : running_->heap.idle().all()) ranges.push_back({idle});
  }
  std::vector<moorage_block> all;
  all.reserve(ranges.size());
  for (const RangeView& range : ranges) all.push_back(block_of(range));
  std::ranges::sort(all, {}, &moorage_block::pointer);
  return all;
}

void Pool::refuse(Session& session, const Placer::Request& request) {
  ++failures_;
  PageHeap& heap = session.running.heap;
  Reclaimer& reclaimer = session.running.reclaimer;
  Shortage shortage;
  shortage.observer = observer_.get();
  shortage.device = ordinal_;
  shortage.wanted = is_stocked_ ? request.order.bytes : settings_.size;
  shortage.was_initial_size = !is_stocked_;
  shortage.lacked_addresses = heap.lack().addresses;

  if (request.is_capturing || !reclaimer.rule().sees_no_capture()) {
    const std::uint64_t covered = total_size(reclaimer.reclaimable(true));
    shortage.behind_capture = excess(reclaimer.quarantine().bytes(), covered);
  }
  for (Lane* lane : lanes_.in_use()) {
    if (lane->in_open_arena()) shortage.kept_for_graphs += lane->sums().free_bytes;
  }
  const moorage_stats& now = shortage.pool = stats();
  const std::uint64_t unused = excess(
      now.held_bytes + now.host_bytes,
      now.live_bytes + now.waiting_bytes + shortage.kept_for_graphs + shortage.behind_capture);
  const std::uint64_t usable = excess(heap.available(reclaimer.free_pages()), heap.room());
  shortage.free = std::min(unused, excess(usable, shortage.behind_capture));
  shortage.stranded = unused - shortage.free;
  shortage.clients = client_stats();
  shortage.host_limit = budget_.limit(Store::host);
  shortage.headroom = budget_.headroom();
  shortage.device_free = session.running.device.free_bytes();
  shortage.device_total = session.running.device.total_bytes();

  session.lock.unlock();
  observer_->refused(*this, shortage, request.stream);
  throw shortage;  // NOLINT(misc-throw-by-value-catch-by-reference): the observer sees it first.
}

}  // namespace moorage::pool
