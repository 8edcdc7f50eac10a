#include "memory/pool/accounts/clients.hpp"

#include <algorithm>

#include "memory/pool/accounts/misuse.hpp"

namespace moorage::pool {

Client& Clients::named(std::string_view name) {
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
  client = {
      .pool = &pool_, .account = static_cast<std::uint8_t>(count_), .name = std::string{name}};
  client.quick_bit = client.bit() | kHeldByGuard;
  ++count_;
  return client;
}

std::span<const Client> Clients::all() {
  const std::lock_guard lock{mutex_};
  return std::span{clients_}.first(count_).subspan(1);
}

}  // namespace moorage::pool
