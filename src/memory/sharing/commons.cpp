#include "memory/sharing/commons.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <memory>

#include "base/quiet_thread.hpp"
#include "base/socket.hpp"
#include "memory/sharing/members.hpp"
#include "records/commons_folder.hpp"

namespace moorage::peers {
namespace {

/// What a name in a commons is at one moment. Taking hold of it neither opens it nor follows a
/// link.
class HeldFile {
 public:
  explicit HeldFile(const std::string& path)
      : handle_{open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC)} {
    if (fstat(handle_.get(), &facts) != 0) facts = {};
  }
  /// It leads to this very file, whatever has become of the name.
  [[nodiscard]] std::string path() const {
    return fmt::format("/proc/thread-self/fd/{}", handle_.get());
  }

  struct stat facts{};

 private:
  Descriptor handle_;
};

std::atomic<unsigned> sockets_closing{0};

}  // namespace

std::vector<std::string> stems_in(const std::string& commons) {
  constexpr std::string_view kEnding = ".card";
  std::vector<std::string> stems;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing{opendir(commons.c_str()), closedir};
  // "." and ".." are two more.
  for (std::size_t seen = 0; listing && seen < status::kMostFilesInCommons + 2; ++seen) {
    const dirent* entry = readdir(listing.get());
    if (entry == nullptr) break;
    const std::string_view name = entry->d_name;
    if (!name.ends_with(kEnding)) continue;
    stems.push_back(fmt::format("{}/{}", commons, name.substr(0, name.size() - kEnding.size())));
  }
  return stems;
}

std::optional<MemberCard> read_member_card(const std::string& stem) {
  const HeldFile held{stem + ".card"};
  if (!S_ISREG(held.facts.st_mode) || held.facts.st_size != sizeof(Card)) return std::nullopt;
  // The owner could hold a lease on it, for which `open` would wait.
  const Descriptor file{open(held.path().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  flock probe{.l_type = F_RDLCK, .l_whence = SEEK_SET};
  if (fcntl(file.get(), F_OFD_GETLK, &probe) != 0) return std::nullopt;
  const uid_t owner = held.facts.st_uid;
  if (probe.l_type == F_UNLCK) {
    if (owner != geteuid()) return std::nullopt;
    for (const char* ending : {".socket", ".card"}) unlink((stem + ending).c_str());
    return std::nullopt;
  }
  alignas(Card) std::array<char, sizeof(Card)> bytes{};
  if (read(file.get(), bytes.data(), bytes.size()) != sizeof(Card)) return std::nullopt;
  const auto card = decode_member_card({bytes.data(), bytes.size()},
                                       stem.substr(stem.rfind('/') + 1), owner, Clock::now());
  return card ? std::optional{MemberCard{owner, *card}} : std::nullopt;
}

MemberSocket::MemberSocket(Descriptor socket) : socket_{std::move(socket)} {
  // From Linux 6.16, the kernel can refuse descriptors. Older headers lack SO_PASSRIGHTS.
  constexpr int kPassRights = 83;
  constexpr int kNo = 0;
  setsockopt(get(), SOL_SOCKET, kPassRights, &kNo, sizeof kNo);
}

MemberSocket::~MemberSocket() {
  if (!socket_) return;
  // A child that was forked meanwhile has the socket too, so closing ours would not be noticed.
  shutdown(get(), SHUT_RDWR);
  ++sockets_closing;
  try {
    start_quiet_thread([socket = get()] {
      close(socket);
      --sockets_closing;
    });
    socket_.release();
  } catch (const std::exception&) {
    --sockets_closing;
  }
}

bool MemberSocket::are_too_many() {
  constexpr unsigned kMostClosing = 64;
  return sockets_closing >= kMostClosing;
}

MemberSocket MemberSocket::connect(const std::string& path, uid_t owner) {
  const HeldFile held{path};
  if (!S_ISSOCK(held.facts.st_mode) || held.facts.st_uid != owner || are_too_many()) return {};
  MemberSocket socket{connect_at(held.path())};
  return socket.member() == owner ? std::move(socket) : MemberSocket{};
}

std::optional<uid_t> MemberSocket::member() const {
  ucred other{};
  socklen_t size = sizeof other;
  if (getsockopt(get(), SOL_SOCKET, SO_PEERCRED, &other, &size) != 0) return std::nullopt;
  return other.uid;
}

std::string MemberSocket::receive() const {
  std::array<char, 256> buffer{};
  iovec data{buffer.data(), buffer.size()};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  // Only a look at first, since taking a message releases its descriptors.
  const ssize_t size = recvmsg(get(), &header, MSG_PEEK | MSG_DONTWAIT);
  if (size <= 0 || (header.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) != 0) return {};
  recv(get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  return {buffer.data(), static_cast<std::size_t>(size)};
}

}  // namespace moorage::peers
