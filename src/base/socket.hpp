#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.hpp"

// Pages travel as file descriptors over a Unix socket, because taking them with pidfd_getfd needs
// ptrace rights that containers deny. No file is left after a crash.
namespace moorage {

using Secret = std::array<unsigned char, 16>;

/// Under the kernel's limit of 253.
inline constexpr std::size_t kDescriptorsPerMessage = 64;

[[nodiscard]] Secret new_secret();

struct Listeners {
  Descriptor nearby;  ///< Its name is abstract, and so known only in this network namespace.
  /// Its file has been deleted, and is reached through /proc. None if no folder can be written.
  Descriptor across_networks;
  Descriptor file;
};
/// Takes a fixed descriptor number, so it is only for a process of our own. Throws `Error`.
[[nodiscard]] Listeners listen_as(const Secret& name);
/// Abstract sockets have no permissions, so each side checks the other, and limits its waits.
[[nodiscard]] bool admit(int peer);
/// Throws `Error` unless that process is this user's, and listens under that name.
[[nodiscard]] Descriptor connect_to(const Secret& name, std::uint32_t process);
/// The waits of the first are limited. Throws `Error`.
[[nodiscard]] std::pair<Descriptor, Descriptor> connected_pair();

// Requests go to sockets that are files, which a private folder keeps from other users.

/// Accepting from it never waits. Throws `Error`.
[[nodiscard]] Descriptor listen_at(const std::string& path);
/// Never waits. None, with `errno` set, if it failed.
[[nodiscard]] Descriptor connect_at(const std::string& path);

/// Also true if the peer has hung up.
[[nodiscard]] bool is_readable(int socket, std::chrono::milliseconds patience);
/// False, with `errno` set, if it failed.
bool send_message(int socket, std::string_view bytes, std::span<const int> descriptors = {});

struct Message {
  std::string bytes;  ///< None if the peer hung up.
  std::vector<Descriptor> descriptors;
};
/// Throws `Error` if the peer is silent, or if this process has no room for the descriptors.
[[nodiscard]] Message receive_message(int socket);

}  // namespace moorage
