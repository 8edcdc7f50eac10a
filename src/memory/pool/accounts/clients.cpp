#include "memory/pool/accounts/clients.hpp"

#include <algorithm>

#include "memory/pool/accounts/misuse.hpp"

namespace moorage::pool {
namespace {

/// An unknown library is taken to have a cache, since only that keeps its registrations good.
Cache cache_of(std::string_view library) {
  if (library == "numba") return Cache::none;
  return library == "torch" ? Cache::segments : Cache::blocks;
}

}  // namespace

Client& Clients::named(std::string_view name, std::optional<Cache> native_cache) {
  const auto is_plain = [](char c) { return c > ' ' && c <= '~'; };
  if (name.empty() || name.size() > kLongestName || !std::ranges::all_of(name, is_plain)) {
    throw Misuse{BadClientName{std::string{name}}};
  }
  const std::lock_guard lock{mutex_};
  for (Client& client : std::span{clients_}.first(count_)) {
    if (client.name == name) return client;
  }
  if (count_ == kAccounts) throw Misuse{TooManyClients{std::string{name}}};
  Client& client = clients_[count_];
  client = {.pool = &pool_,
            .account = static_cast<std::uint8_t>(count_.load()),
            .name = std::string{name},
            .cache = native_cache.value_or(cache_of(name)),
            .is_native = native_cache.has_value()};
  client.quick_bit = client.bit() | kHeldByGuard;
  ++count_;
  return client;
}

}  // namespace moorage::pool
