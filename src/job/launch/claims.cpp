#include "job/launch/claims.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <chrono>
#include <thread>

#include "job/machine/discover/occupancy.hpp"
#include "records/directory.hpp"

namespace moorage {
namespace {

/// Calls `bind` or `connect` for an abstract name, and returns `errno` or 0.
template <typename Call>
int call_with_name(Call call, std::string_view name, Descriptor& end) {
  end = Descriptor{socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return call(end.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 ? 0 : errno;
}

/// Jobs compete with those in the same scope. Jobs inside a worker divide what that worker has
/// claimed, and a simulated machine belongs to those who share a state directory.
std::string claim_prefix(const Survey& survey) {
  const Environment& environment = survey.constraints.environment;
  std::string scope = lookup(environment, "MOORAGE_DEVICE_UUID").value_or("");
  if (survey.inventory.simulated) {
    scope += survey.inventory.name + status::state_directory_name();
  }
  return fmt::format("moorage-gpu-{:x}-", scope.empty() ? 0 : std::hash<std::string>{}(scope));
}

std::string claim_name_of(const Survey& survey, const Device& device) {
  // The partitions of an AMD GPU share a UUID, but not an address.
  const bool by_address = device.gpu.vendor == Vendor::amd && device.gpu.pci;
  return claim_prefix(survey) + (by_address ? device.gpu.pci->str() : device.uuid());
}

}  // namespace

bool claim_name(std::string_view name, Descriptor& claim) {
  return call_with_name(bind, name, claim) != EADDRINUSE;
}

Claims::Claims(const Survey& survey, const std::vector<Device>& devices) {
  for (const Device& device : devices) {
    Descriptor claim;
    // Listening lets the kernel tell those who ask which process this is.
    if (claim_name(claim_name_of(survey, device), claim) && listen(claim.get(), SOMAXCONN) == 0) {
      names_.push_back(std::move(claim));
    }
  }
}

void Claims::keep_across_exec() const {
  for (const Descriptor& name : names_) fcntl(name.get(), F_SETFD, 0);
}

std::optional<Holder> claimant(const Survey& survey, const Device& device) {
  Descriptor probe;
  const int failure = call_with_name(connect, claim_name_of(survey, device), probe);
  // Nobody accepts, so after thousands of questions the queue is full.
  if (failure != 0 && failure != EAGAIN) return std::nullopt;
  Holder holder{.is_launcher = true};
  ucred peer{};
  socklen_t size = sizeof peer;
  if (failure == 0 && getsockopt(probe.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
      peer.pid > 0) {
    holder.pid = peer.pid;
    holder.user = user_name(peer.uid);
  }
  return holder;
}

Turn::Turn(const Survey& survey) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (!claim_name(claim_prefix(survey) + "turn", name_) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(5ms);
  }
}

}  // namespace moorage
