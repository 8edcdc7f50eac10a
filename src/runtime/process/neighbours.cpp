#include "runtime/process/neighbours.hpp"

#include <algorithm>

#include "runtime/process/pools.hpp"
#include "runtime/process/process_observer.hpp"
#include "runtime/process/sharer.hpp"

namespace moorage::runtime {
namespace {

/// More than a context or a kernel's code takes on any GPU so far.
constexpr std::uint64_t kUnknownNeed = 1_GiB;

Sharer* sharer_on(int device) {
  pool::Pool* pool = find_shared_pool(device);
  return pool != nullptr ? dynamic_cast<ProcessObserver&>(pool->observer()).sharer() : nullptr;
}

std::uint64_t free_on(const gpu::Device& device) {
  device.prepare();
  const gpu::Device::Scope scope{device};
  return device.free_bytes();
}

template <typename Bytes>
std::vector<peers::Card> holders(int own_device, const Bytes& bytes_of) {
  const Sharer* own = sharer_on(own_device);
  std::vector<peers::Card> cards;
  for (const peers::Neighbour& one : neighbourhood().all()) {
    const bool is_own = own != nullptr && one.card.id == own->id();
    if (!is_own && bytes_of(one.card) > 0) cards.push_back(one.card);
  }
  std::ranges::sort(cards, std::greater{}, bytes_of);
  return cards;
}

}  // namespace

const peers::Neighbourhood& neighbourhood() {
  static const auto* const instance = new peers::Neighbourhood;
  return *instance;
}

std::vector<peers::Card> neighbours_on(int device) {
  return holders(device, [uuid = gpu::Device::uuid_of(device)](const peers::Card& card) {
    return peers::text_in(card.uuid) == uuid ? card.holdings.held : 0;
  });
}

std::vector<peers::Card> neighbours_on_host(int device) {
  return holders(device, [](const peers::Card& card) { return card.host_bytes; });
}

std::uint64_t spare_on(int device) {
  std::uint64_t spare = 0;
  for (const peers::Card& card : neighbours_on(device)) {
    if (!card.is_silent(peers::Clock::now())) spare += card.holdings.spare;
  }
  return spare;
}

std::uint64_t on_offer_to(pool::Pool& pool) {
  if (!pool.has_started() || !is_shared(pool)) return 0;
  const std::uint64_t spare = spare_on(pool.ordinal());
  if (spare == 0) return 0;
  const moorage_stats now = pool.stats();
  const std::uint64_t free = free_on(pool.device());
  const std::uint64_t homebound = pool.homebound_bytes();
  const std::uint64_t owed = excess(pool.budget().headroom() + homebound, free);
  return round_down(std::min(excess(spare, owed), excess(excess(now.limit_bytes, now.held_bytes),
                                                         std::max(free, homebound))),
                    now.page_bytes);
}

bool borrow_for_driver(int device, std::uint64_t bytes) {
  Sharer* sharer = sharer_on(device);
  if (sharer == nullptr || !gpu::is_primary_context_open(device)) {
    // The call may be the one that opens our context, so the GPU cannot be asked what it has free.
    peers::Borrower borrower{neighbourhood(), gpu::Device::uuid_of(device),
                             sharer != nullptr ? sharer->id() : 0};
    return borrower.borrow({.bytes = bytes > 0 ? bytes : kUnknownNeed, .margin = 64_MiB}) > 0;
  }
  const gpu::Device& gpu = find_shared_pool(device)->device();
  if (bytes > gpu.total_bytes()) return false;
  const std::uint64_t lacking =
      bytes > 0 ? excess(bytes, free_on(gpu)) : std::min(kUnknownNeed, gpu.total_bytes() / 16);
  return sharer->borrow_or_fail(lacking);
}

bool has_neighbours(int device) {
  const Sharer* sharer = sharer_on(device);
  const std::uint64_t self = sharer != nullptr ? sharer->id() : 0;
  return !neighbourhood().on(gpu::Device::uuid_of(device), self).empty();
}

std::uint64_t margin_on(const gpu::Device& device) {
  return std::min(device.total_bytes() / 256, 256_MiB);
}

std::uint64_t lacking_for(pool::Pool& pool, std::uint64_t bytes) {
  return excess(bytes + pool.budget().headroom(), free_on(pool.device()));
}

}  // namespace moorage::runtime
