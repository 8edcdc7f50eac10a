#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.hpp"

// Pages travel as file descriptors over a Unix socket, because taking them with pidfd_getfd needs
// ptrace rights that containers deny. Its name is abstract: no file is left after a crash.
namespace moorage {

using Secret = std::array<unsigned char, 16>;

/// Under the kernel's limit of 253.
inline constexpr std::size_t kDescriptorsPerMessage = 64;

[[nodiscard]] Descriptor listen_as(const Secret& name);
/// Abstract sockets have no permissions, so each side checks the other, and limits its waits.
[[nodiscard]] bool admit(int peer);
/// Throws `Error` unless a process of this user listens there.
[[nodiscard]] Descriptor connect_to(const Secret& name);

// Errands go to sockets that are files, which a private folder keeps from other users.

/// Accepting from it never waits. Throws `Error`.
[[nodiscard]] Descriptor listen_at(const std::string& path);
/// Never waits. None, with `errno` set, if it failed.
[[nodiscard]] Descriptor connect_at(const std::string& path);

/// False, with `errno` set, if it failed.
bool send_message(int socket, std::string_view bytes, std::span<const int> descriptors = {});

struct Message {
  std::string bytes;  ///< None if the peer hung up.
  std::vector<Descriptor> descriptors;
};
/// Throws `Error` if the peer is silent, or if this process has no room for the descriptors.
[[nodiscard]] Message receive_message(int socket);

}  // namespace moorage
