#include "memory/pool/accounts/caches.hpp"

#include <algorithm>

#include "base/bytes.hpp"

namespace moorage::pool {

void Caches::report(unsigned account, moorage_cache kind, std::uint64_t least_bytes) {
  kinds_[account] = kind;
  least_[account] = least_bytes;
}

void Caches::empty(std::uint32_t owners) {
  for (const Client& client : clients_.all()) {
    if ((owners & client.bit()) != 0) meter_.forget_freed(client.account, UINT64_MAX);
  }
}

Caches::Shares Caches::divide(const Supply& supply) {
  Shares shares;
  shares.of_unused = std::min(supply.unused, supply.in_mempools);
  std::uint64_t left = supply.unused - shares.of_unused;
  std::uint64_t live = 0;
  unsigned owner_of_pages = kAllClients;
  // What a client without a cache has freed is free, as it is after cudaFree.
  for (const moorage_cache kind : {MOORAGE_CACHE_FREED, MOORAGE_CACHE_PAGES, MOORAGE_CACHE_NONE}) {
    for (const Client& client : clients_.all()) {
      const unsigned account = client.account;
      if (kinds_[account] != kind) continue;
      const Meter::Figures figures = meter_.figures(account);
      const std::uint64_t freed = std::min(figures.freed, left);
      if (freed < figures.freed) meter_.forget_freed(account, figures.freed - freed);
      left -= freed;
      live += figures.live;
      const std::uint64_t cached = kind == MOORAGE_CACHE_NONE ? 0 : freed;
      const std::uint64_t untaken = excess(least_[account], figures.live + cached);
      shares.by_account[account] = cached + untaken;
      shares.of_unused += cached;
      shares.untaken += untaken;
      if (kind == MOORAGE_CACHE_PAGES && figures.allocations > 0) owner_of_pages = account;
    }
  }
  // No peak explains the ends of pages, or what several streams each keep.
  if (owner_of_pages != kAllClients) {
    const std::uint64_t rest = std::min(left, excess(live + supply.unused, supply.stock));
    shares.by_account[owner_of_pages] += rest;
    shares.of_unused += rest;
  }
  return shares;
}

}  // namespace moorage::pool
