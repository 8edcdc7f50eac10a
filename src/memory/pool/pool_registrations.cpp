// Memory that another device holds, whether blocks live there or not.
#include <algorithm>

#include "memory/pool/pool.hpp"

namespace moorage::pool {
namespace {

RegistrationId new_registration_id() {
  static constinit std::atomic<RegistrationId> last{RegistrationId{1} << 63};
  return ++last;
}

void let_go(PageHeap& heap, const Registration& registration) {
  for (const Extent& run : registration.memory.all()) heap.deregister_memory(run);
}

}  // namespace

RegistrationId Pool::register_range(Extent range, std::uint32_t owners, bool has_visible_end) {
  const RegistrationId id = has_visible_end ? new_registration_id() : range.start;
  observer_->pin_at_home(*this, table().pages_around(range), [&] {
    const std::lock_guard lock{mutex_};
    Registration& entry = pins_.registrations[id];
    entry.range = {range.start, std::max(range.end, entry.range.end)};
    entry.owners |= owners;
    for (const Backing& one : table().backing_of(range)) {
      if (entry.memory.contains(one.extent)) continue;
      entry.memory.insert(one.extent);
      running_->heap.register_memory(one.extent);
    }
  });
  return id;
}

void Pool::deregister(RegistrationId id) {
  if (!has_started()) return;
  const std::lock_guard lock{mutex_};
  if (const auto entry = pins_.registrations.extract(id)) {
    let_go(running_->heap, entry.mapped());
  }
}

void Pool::empty_cache_of(const Client* client) {
  if (!has_started()) return;
  const std::lock_guard lock{mutex_};
  end_idle_registrations(client != nullptr ? client->bit() : kAnyOwner);
}

/// Needs the mutex. A library keeps a whole segment while one of its blocks lives there.
bool Pool::end_idle_registrations(std::uint32_t owners) {
  if (pins_.registrations.empty()) return false;
  std::vector<RangeView> live;
  for (Lane* lane : lanes_.in_use()) lane->append_ranges(live);
  std::erase_if(live, [](const RangeView& range) { return range.state != Range::State::live; });
  const auto end_of = [](const RangeView& range) { return range.extent.end; };
  std::ranges::sort(live, {}, end_of);
  const auto is_in_use = [&](const Registration& registration) {
    for (auto block = std::ranges::upper_bound(live, registration.range.start, {}, end_of);
         block != live.end() && block->extent.start < registration.range.end; ++block) {
      if ((clients_.of_account(block->account).bit() & registration.owners) != 0) return true;
    }
    return false;
  };
  return std::erase_if(pins_.registrations, [&](const auto& entry) {
           if ((entry.second.owners & owners) == 0 || is_in_use(entry.second)) return false;
           let_go(running_->heap, entry.second);
           return true;
         }) > 0;
}

/// Needs the mutex. Alone, a library empties its cache before it fails. Another's cache would stay
/// as it is, so that one goes last, and only for a request that could then fit.
bool Pool::end_registrations_for(const Client& client, std::uint64_t bytes) {
  if (end_idle_registrations(client.bit())) return true;
  if (pins_.registrations.empty()) return false;
  const std::uint64_t held = budget_.taken(Store::device) + budget_.taken(Store::host);
  return bytes <= excess(held, meter_.figures(kAllClients).live) + running_->heap.room() &&
         end_idle_registrations(kAnyOwner);
}

/// Needs the mutex.
void Pool::end_all_registrations() {
  for (const auto& [id, entry] : pins_.registrations) let_go(running_->heap, entry);
  pins_.registrations.clear();
}

/// Needs the mutex.
std::uint64_t Pool::registered_free_bytes() {
  if (pins_.registrations.empty()) return 0;
  const PageHeap& heap = running_->heap;
  std::uint64_t bytes = 0;
  for (const auto& runs :
       {heap.idle().all(), running_->reclaimer.waiting_room().pages(heap.page_bytes()),
        running_->reclaimer.free_pages()}) {
    for (const Extent& run : runs) {
      for (const std::uint64_t address : heap.registered(run)) {
        bytes += heap.bytes_on_device({table().find(address)->extent});
      }
    }
  }
  return bytes;
}

}  // namespace moorage::pool
