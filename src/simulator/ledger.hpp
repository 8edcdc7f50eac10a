#pragma once

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "base/error.hpp"

namespace moorage::simulated {

/// What each process holds on one simulated device, for those that name the same folder in
/// MOORAGE_SIMULATE_SHARED.
///
/// A process locks one byte of an empty file to claim a slot, and as many more as it holds. The
/// kernel drops the lock when the process dies, a forked child does not inherit it, and nobody
/// waits for a stopped process. Closing any descriptor of the file would drop it too, so none is.
class Ledger {
 public:
  Ledger() = default;
  /// Throws `Error`.
  explicit Ledger(const std::string& uuid) {
    const char* folder = std::getenv("MOORAGE_SIMULATE_SHARED");
    if (folder == nullptr || *folder == '\0') return;
    std::string name = uuid;
    std::ranges::replace(name, '/', '-');
    // The folder's mode and the umask say whether other users share the device.
    file_ = open(fmt::format("{}/{}", folder, name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (file_ >= 0) return;
    throw Error{fmt::format("MOORAGE_SIMULATE_SHARED must name a writable folder; {}: {}", folder,
                            std::strerror(errno))};
  }

  explicit operator bool() const { return file_ >= 0; }

  /// Tells the others what this process now holds. Needs the driver's lock.
  void declare(std::uint64_t bytes) const {
    if (file_ < 0) return;
    if (owner_ != getpid()) claim_slot();
    const off_t start = slot_ * kSlot;
    const auto end = start + 1 + static_cast<off_t>(std::min<std::uint64_t>(bytes, kSlot - 2));
    (void)ask(F_SETLK, F_WRLCK, start, end);
    (void)ask(F_SETLK, F_UNLCK, end, start + kSlot);
  }

  /// Bytes by process id, this process's included. One that has no id in this PID namespace gets a
  /// number that no process has.
  [[nodiscard]] std::map<pid_t, std::uint64_t> holders() const {
    std::map<pid_t, std::uint64_t> found;
    std::vector<std::pair<off_t, off_t>> unsearched{{0, kProcessIds}};
    while (file_ >= 0 && !unsearched.empty()) {
      const auto [first, last] = unsearched.back();
      unsearched.pop_back();
      if (first >= last) continue;
      // Unlike F_GETLK, this reports the caller's own locks too.
      const struct flock lock = ask(F_OFD_GETLK, F_WRLCK, first * kSlot, last * kSlot);
      if (lock.l_type == F_UNLCK) continue;
      const off_t slot = std::clamp(lock.l_start / kSlot, first, last - 1);
      const pid_t id = lock.l_pid > 0 ? lock.l_pid : static_cast<pid_t>(kProcessIds + slot);
      if (lock.l_len > 1) found[id] = static_cast<std::uint64_t>(lock.l_len - 1);
      unsearched.insert(unsearched.end(), {{first, slot}, {slot + 1, last}});
    }
    return found;
  }

  [[nodiscard]] std::uint64_t held_by_others() const {
    std::uint64_t sum = 0;
    for (const auto& [id, bytes] : holders()) sum += id != getpid() ? bytes : 0;
    return sum;
  }

 private:
  static constexpr off_t kSlot = off_t{1} << 40;
  static constexpr off_t kProcessIds = off_t{1} << 22;  ///< Linux's PID_MAX_LIMIT.

  [[nodiscard]] struct flock ask(int command, short type, off_t begin, off_t end) const {
    struct flock lock{.l_type = type, .l_whence = SEEK_SET, .l_start = begin, .l_len = end - begin};
    if (fcntl(file_, command, &lock) != 0) lock.l_type = F_UNLCK;
    return lock;
  }

  /// A process in another PID namespace may have the same id, and so have taken that slot.
  void claim_slot() const {
    owner_ = getpid();
    for (slot_ = owner_;; slot_ = (slot_ + 1) % kProcessIds) {
      const off_t start = slot_ * kSlot;
      if (ask(F_SETLK, F_WRLCK, start, start + 1).l_type != F_UNLCK) return;
      if (errno != EAGAIN && errno != EACCES) return;
    }
  }

  int file_ = -1;
  mutable pid_t owner_ = 0;  ///< Of the slot. A forked child claims its own.
  mutable off_t slot_ = 0;
};

}  // namespace moorage::simulated
