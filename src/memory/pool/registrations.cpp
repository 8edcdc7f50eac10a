#include "memory/pool/registrations.hpp"

#include <algorithm>

namespace moorage::pool {

RegistrationId Registrations::add(Extent range, std::uint32_t owners, bool has_visible_end) {
  static constinit std::atomic<RegistrationId> last{RegistrationId{1} << 63};
  const RegistrationId id = has_visible_end ? ++last : range.start;
  provider_.pin_at_home(pool_, table_.pages_around(range), [&] {
    const std::lock_guard lock{mutex_};
    Registration& entry = all_[id];
    entry.range = {range.start, std::max(range.end, entry.range.end)};
    entry.owners |= owners;
    for (const Backing& one : table_.backing_of(range)) {
      if (entry.memory.contains(one.extent)) continue;
      entry.memory.insert(one.extent);
      heap_.register_memory(one.extent);
    }
  });
  return id;
}

void Registrations::let_go(const Registration& registration) {
  for (const Extent& run : registration.memory.all()) heap_.deregister_memory(run);
}

void Registrations::remove(RegistrationId id) {
  const std::lock_guard lock{mutex_};
  if (const auto entry = all_.extract(id)) let_go(entry.mapped());
}

void Registrations::empty_cache_of(const Client& client) {
  const std::lock_guard lock{mutex_};
  end_idle(client);
}

/// A library keeps a whole segment while one of its blocks lives there.
bool Registrations::end_idle(const Client& client) {
  if (all_.empty()) return false;
  std::vector<RangeView> live = lanes_.live_ranges();
  std::erase_if(live, [&](const RangeView& range) { return range.account != client.account; });
  const auto end_of = [](const RangeView& range) { return range.extent.end; };
  std::ranges::sort(live, {}, end_of);
  for (auto& [id, registration] : all_) {
    const auto block = std::ranges::upper_bound(live, registration.range.start, {}, end_of);
    if (block != live.end() && block->extent.start < registration.range.end) continue;
    registration.owners &= ~client.bit();
    if (registration.owners == 0) let_go(registration);
  }
  return std::erase_if(all_, [](const auto& entry) { return entry.second.owners == 0; }) > 0;
}

void Registrations::end_all() {
  for (const auto& [id, entry] : std::exchange(all_, {})) let_go(entry);
}

std::uint64_t Registrations::free_bytes() {
  if (all_.empty()) return 0;
  std::vector<Extent> kept;
  for (const Extent& run : reclaimer_.unused_pages()) {
    for (const std::uint64_t start : heap_.registered(run))
      kept.push_back(table_.find(start)->extent);
  }
  return heap_.bytes_on_device(std::move(kept));
}

}  // namespace moorage::pool
