#include "memory/pool/heap/address_space.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <set>

#include "driver/gpu/virtual_memory.hpp"

namespace moorage::pool {
namespace {

/// Spare addresses let a large block be placed in a row however scattered the free pages are.
constexpr std::uint64_t kAddressesPerByte = 12;
/// Under `ulimit -v` the program needs addresses too, so we take them in this many steps at least.
constexpr std::uint64_t kStepsToTheLimit = 32;

std::uint64_t process_address_limit() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

}  // namespace

// Each reservation ends in a page that is never used. Two that the driver places side by side are
// then still apart for us, as they must be: it does not let one copy run across them.

AddressSpace::AddressSpace(std::uint64_t capacity, std::uint64_t page_bytes)
    : capacity_{capacity}, page_bytes_{page_bytes} {}

AddressSpace::~AddressSpace() {
  for (const auto& [usable, size_class] : reservations_) {
    gpu::if_possible(
        [&, extent = usable] { gpu::free_addresses(extent.start, extent.size() + page_bytes_); });
  }
}

std::vector<Extent> AddressSpace::holes_for(SizeClass size_class) const {
  std::vector<Extent> found;
  for (const Reservation& reservation : reservations_) {
    if (reservation.size_class != size_class) continue;
    for (const Extent& hole : holes_.within(reservation.usable)) found.push_back(hole);
  }
  return found;
}

bool AddressSpace::grow(std::uint64_t size, SizeClass size_class) {
  const std::uint64_t needed = round_up(size, page_bytes_);
  const std::uint64_t ample =
      std::min(capacity_ * (size_class == SizeClass::large ? kAddressesPerByte : 1),
               process_address_limit() / kStepsToTheLimit);
  for (std::uint64_t wanted = ample;; wanted /= 2) {
    const std::uint64_t bytes = std::max(round_down(wanted, page_bytes_), needed);
    if (const auto start = gpu::reserve_addresses(bytes + page_bytes_, page_bytes_)) {
      reservations_.push_back({{*start, *start + bytes}, size_class});
      holes_.insert(reservations_.back().usable);
      return true;
    }
    if (bytes == needed) return false;
  }
}

void AddressSpace::shrink(bool keeps_oldest) {
  std::set<SizeClass> seen;
  for (auto one = reservations_.begin(); one != reservations_.end();) {
    const bool is_oldest = seen.insert(one->size_class).second;
    if ((is_oldest && keeps_oldest) || !holes_.contains(one->usable)) {
      ++one;
      continue;
    }
    gpu::free_addresses(one->usable.start, one->usable.size() + page_bytes_);
    holes_.remove(one->usable);
    one = reservations_.erase(one);
  }
}

}  // namespace moorage::pool
