#include "job/launch/ports.hpp"

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <optional>

#include "job/launch/claims.hpp"

namespace moorage {
namespace {

/// The port that binding to `port` gives, if it can be bound.
std::optional<unsigned> try_port(unsigned port) {
  const Descriptor probe{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  const int yes = 1;
  setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  sockaddr_in address{.sin_family = AF_INET,
                      .sin_port = htons(static_cast<std::uint16_t>(port)),
                      .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (bind(probe.get(), generic, size) != 0 || getsockname(probe.get(), generic, &size) != 0) {
    return std::nullopt;
  }
  return ntohs(address.sin_port);
}

bool claim_port(unsigned port, Descriptor& claim) {
  return claim_name(fmt::format("moorage-port-{}", port), claim);
}

}  // namespace

bool reserve_port(unsigned port, Descriptor& claim) {
  // The user chose it, so a claim by a job that may never listen there does not count.
  (void)claim_port(port, claim);
  return try_port(port).has_value();
}

unsigned free_port(unsigned wanted, Descriptor& claim) {
  for (const unsigned port : {wanted, 0U, 0U}) {
    if (const auto bound = try_port(port); bound && claim_port(*bound, claim)) return *bound;
  }
  return wanted;
}

}  // namespace moorage
