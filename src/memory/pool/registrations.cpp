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

void Registrations::empty_caches_of(std::uint32_t owners) {
  const std::lock_guard lock{mutex_};
  end_idle(owners);
}

/// A library keeps a whole segment while one of its blocks lives there.
bool Registrations::end_idle(std::uint32_t owners) {
  if (all_.empty()) return false;
  std::vector<RangeView> live = lanes_.live_ranges();
  const auto end_of = [](const RangeView& range) { return range.extent.end; };
  std::ranges::sort(live, {}, end_of);
  const auto is_in_use = [&](const Registration& registration) {
    for (auto block = std::ranges::upper_bound(live, registration.range.start, {}, end_of);
         block != live.end() && block->extent.start < registration.range.end; ++block) {
      const Client& client = accounts_.clients.of_account(block->account);
      if ((client.bit() & registration.owners) != 0) return true;
    }
    return false;
  };
  return std::erase_if(all_, [&](const auto& entry) {
           if ((entry.second.owners & owners) == 0 || is_in_use(entry.second)) return false;
           let_go(entry.second);
           return true;
         }) > 0;
}

/// Alone, a library empties its cache before it fails. Another's cache would stay as it is, so that
/// one goes last, and only for a request that could then fit.
bool Registrations::end_for(const Client& client, std::uint64_t bytes) {
  if (end_idle(client.bit())) return true;
  return !all_.empty() &&
         bytes <= excess(budget_.taken_in_all(), accounts_.live_bytes()) + heap_.room() &&
         end_idle(kAnyOwner);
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
