// What a pool tells about itself: statistics, snapshots and the out-of-memory message.
#include <fmt/format.h>

#include <algorithm>

#include "pool/pool.hpp"
#include "pool/publication.hpp"

namespace moorage::pool {
namespace {

std::string listed(const std::vector<std::string>& items) {
  return fmt::format("{}", fmt::join(items, ", "));
}

}  // namespace

moorage_stats Pool::stats() {
  lanes_.drain_backlogs();
  const Ledger::Figures total = ledger_.figures(kAllClients);
  return {.live_bytes = total.live,
          .peak_bytes = total.peak,
          .held_bytes = counters_.held,
          .peak_held_bytes = counters_.peak_held,
          .host_bytes = counters_.host,
          .waiting_bytes = started() ? supply_->waiting_room().bytes() : 0,
          .limit_bytes = limit_,
          .page_bytes = counters_.page_bytes,
          .driver_takes = counters_.takes,
          .driver_returns = counters_.returns,
          .remapped_bytes = counters_.remapped,
          .waits = counters_.waits,
          .failures = failures_};
}

std::vector<moorage_client_stats> Pool::client_stats() {
  lanes_.drain_backlogs();
  const std::lock_guard lock{clients_mutex_};
  std::vector<moorage_client_stats> all;
  for (unsigned account = 1; account < client_count_; ++account) {
    const Ledger::Figures figures = ledger_.figures(account);
    all.push_back({.name = clients_[account].name.c_str(),
                   .live_bytes = figures.live,
                   .peak_bytes = figures.peak,
                   .allocations = figures.allocations});
  }
  return all;
}

std::vector<OutsideUse> Pool::outside() const {
  std::vector<OutsideUse> uses;
  if (const GuardLink* guard = guard_link()) {
    uses.resize(32);
    uses.resize(guard->outside_use(settings_.device, uses.data(), uses.size()));
  }
  return uses;
}

void Pool::reset_peaks() {
  lanes_.drain_backlogs();
  ledger_.reset_peaks();
  counters_.peak_held = counters_.held.load();
}

std::uint64_t Pool::available() {
  const Session session{*this};
  return supply_->available();
}

moorage_block Pool::block_of(const Lane& lane, const Range& range) {
  moorage_block block{.pointer = reinterpret_cast<void*>(range.address),
                      .bytes = range.size,
                      .state = MOORAGE_BLOCK_FREE,
                      .device = settings_.device,
                      .stream = lane.stream,
                      .arena = lane.key.arena};
  if (range.state != Range::State::free) {
    block.state = range.state == Range::State::live ? MOORAGE_BLOCK_LIVE : MOORAGE_BLOCK_WAITING;
    block.requested_bytes = range.requested;
    block.client = reinterpret_cast<moorage_client*>(&clients_[range.client]);
  }
  return block;
}

moorage_block Pool::describe(std::uint64_t address) {
  const LockedBlock block{address};
  return block.lane->pool.block_of(*block.lane, **block.slot);
}

bool Pool::try_describe_and_free(std::uint64_t address, moorage_block& block) {
  Lane* lane = page_directory.find(address);
  if (lane == nullptr) return false;
  const auto lock = lane->lock_settled();
  Range*& slot = lane->index.find(address);
  if (slot == nullptr || slot->has_attachments) return false;
  block = lane->pool.block_of(*lane, *slot);
  lane->heap.release(lane->retire(slot), lane->epoch);
  return true;
}

std::vector<moorage_block> Pool::blocks() {
  std::vector<moorage_block> all;
  if (!started()) return all;
  const std::lock_guard lock{mutex_};
  for (Lane& lane : lanes_.all()) {
    const auto lane_lock = lane.lock_settled();
    lane.heap.for_each([&](const Range& range) { all.push_back(block_of(lane, range)); });
  }
  for (const Extent& idle : supply_->store().idle()) {
    all.push_back({.pointer = reinterpret_cast<void*>(idle.start),
                   .bytes = idle.size(),
                   .state = MOORAGE_BLOCK_FREE,
                   .device = settings_.device});
  }
  std::ranges::sort(all, {}, &moorage_block::pointer);
  return all;
}

/// Needs a Session.
void Pool::refuse(std::uint64_t bytes, std::string_view purpose) {
  ++failures_;
  const moorage_stats now = stats();
  std::uint64_t in_arenas = 0;
  for (Lane& lane : lanes_.all()) {
    const std::lock_guard lock{lane.lock};
    in_arenas += lane.in_open_arena() ? lane.heap.free_bytes() : 0;
  }

  std::vector<moorage_client_stats> clients = client_stats();
  std::ranges::stable_sort(clients, std::greater{}, &moorage_client_stats::live_bytes);
  std::vector<std::string> parts;
  const auto add_part = [&](std::string_view holder, std::uint64_t part) {
    if (part > 0) parts.push_back(fmt::format("{} {}", holder, format_bytes(part)));
  };
  for (const moorage_client_stats& client : clients) add_part(client.name, client.live_bytes);
  add_part("kept for graphs", in_arenas);
  add_part("freed but still in use by a stream", now.waiting_bytes);
  const std::uint64_t unused =
      excess(now.held_bytes + now.host_bytes, now.live_bytes + in_arenas + now.waiting_bytes);
  const std::uint64_t promised =
      supply_->store().room() + supply_->waiting_room().page_bytes(now.page_bytes);
  const std::uint64_t usable = std::min(unused, excess(supply_->available(), promised));
  add_part("free", usable);
  add_part("stranded between live blocks", unused - usable);

  std::string text =
      fmt::format("moorage could not {} {} on cuda:{}. The pool holds {}", purpose,
                  format_bytes(bytes), settings_.device, format_bytes(now.held_bytes));
  if (settings_.limit != UINT64_MAX) text += " of its limit of " + format_bytes(settings_.limit);
  if (supply_->store().spills()) {
    text += fmt::format(", and {} of the {} allowed in host memory", format_bytes(now.host_bytes),
                        format_bytes(settings_.host_limit_here()));
  }
  text += parts.empty() ? "." : ": " + listed(parts) + ".";

  const std::uint64_t free = device_->free_bytes();
  text += fmt::format(" The GPU has {} free of {}", format_bytes(free),
                      format_bytes(device_->total_bytes()));
  if (const std::uint64_t headroom = settings_.headroom_on(device_->total_bytes())) {
    text += ", with a headroom of " + format_bytes(headroom);
  }
  parts.clear();
  std::uint64_t unexplained = excess(device_->total_bytes(), free + now.held_bytes);
  for (const OutsideUse& use : outside()) {
    add_part(use.library, use.bytes);
    unexplained = excess(unexplained, use.bytes);
  }
  add_part("contexts and other processes", unexplained);
  text += parts.empty() ? "." : "; outside the pool: " + listed(parts) + ".";

  if (!stocked_) {
    text += " Lower --pool-size.";
  } else if (supply_->store().spills()) {
    text += " Free some data, or raise --host-limit.";
  } else {
    text += settings_.limit < now.held_bytes + free ? " Free some data, raise --pool-limit,"
                                                    : " Free some data,";
    text += " or let it spill to the host with --memory overflow.";
  }
  record_shortage(*this, text);
  throw OutOfMemory{text};
}

}  // namespace moorage::pool
