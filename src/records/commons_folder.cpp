#include "records/commons_folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/text.hpp"

namespace moorage::status {
namespace {

[[noreturn]] void refuse_commons(const std::string& path, std::string_view fault) {
  throw RequestError{fmt::format("--commons {}: {}", quote(path), fault)};
}

/// A user namespace shows every user that it lacks, the host's root too, under one id. There the
/// owner cannot be told, so `moorage cdi` checks it on the host.
bool may_be_root(uid_t owner) {
  if (owner == 0) return true;
  const std::string stand_in = read_regular_file("/proc/sys/kernel/overflowuid", 16).value_or("");
  const std::string map = read_regular_file("/proc/self/uid_map", 64).value_or("");
  const bool has_every_user = map.empty() || trim(map).ends_with(" 4294967295");
  return !has_every_user && parse_unsigned(trim(stand_in)) == owner;
}

bool lets_writers_replace(mode_t mode) {
  return S_ISDIR(mode) && (mode & (S_IWGRP | S_IWOTH)) != 0 && (mode & S_ISVTX) == 0;
}

/// An allocation reads the folder, and would wait for as long as its server did not answer.
bool is_on_a_server(const std::string& folder) {
  // NFS, CIFS, SMB2, Ceph, Lustre, GPFS and BeeGFS.
  constexpr std::array<std::uint32_t, 7> kKinds{0x6969,     0xff534d42, 0xfe534d42, 0x00c36400,
                                                0x0bd00bd0, 0x47504653, 0x19830326};
  struct statfs found{};
  return statfs(folder.c_str(), &found) == 0 &&
         std::ranges::count(kKinds, static_cast<std::uint32_t>(found.f_type)) > 0;
}

/// With an ACL, the mode's group bits are only the most that any of its entries gives.
bool acl_lets_in_guests(const std::string& folder, mode_t mode) {
  constexpr const char* kName = "system.posix_acl_access";
  const auto count = [](ssize_t size) {
    return static_cast<std::size_t>(std::max<ssize_t>(size, 0));
  };
  std::string list(count(getxattr(folder.c_str(), kName, nullptr, 0)), '\0');
  if (list.empty() || (mode & S_IXGRP) == 0) return false;
  list.resize(count(getxattr(folder.c_str(), kName, list.data(), list.size())));
  posix_acl_xattr_entry entry{};
  for (std::size_t at = sizeof(posix_acl_xattr_header); at + sizeof entry <= list.size();
       at += sizeof entry) {
    std::memcpy(&entry, &list[at], sizeof entry);
    if ((entry.e_perm & (ACL_EXECUTE | ACL_WRITE)) == ACL_EXECUTE) return true;
  }
  return false;
}

/// Whoever could rename a folder or a link on the way could put a folder of their own in its place.
void check_way_to(const std::string& path, const std::string& named) {
  for (std::size_t end = 0; end != std::string::npos;) {
    const std::string step = path.substr(0, std::max<std::size_t>(end, 1));
    end = end == path.size() ? std::string::npos : std::min(path.find('/', end + 1), path.size());
    struct stat found{};
    const bool is_safe = lstat(step.c_str(), &found) == 0 && !lets_writers_replace(found.st_mode) &&
                         (found.st_uid == geteuid() || may_be_root(found.st_uid));
    if (!is_safe) {
      refuse_commons(named, fmt::format("a user could replace it by way of {}; have it made where "
                                        "only root can write, such as in /var/lib",
                                        quote(step)));
    }
    if (!S_ISLNK(found.st_mode)) continue;
    const std::filesystem::path link{step};
    std::error_code gone;
    const std::filesystem::path target = std::filesystem::read_symlink(link, gone);
    check_way_to(link.parent_path() / target, named);
  }
}

}  // namespace

std::string safe_commons(const std::string& path) {
  std::string real(PATH_MAX, '\0');
  struct stat found{};
  if (realpath(path.c_str(), real.data()) == nullptr || stat(real.c_str(), &found) != 0) {
    const std::string reason = std::generic_category().message(errno);
    refuse_commons(path, reason + "; root makes one with `install -d -m 3770 -g GROUP DIR`");
  }
  real.resize(real.find('\0'));
  if (!S_ISDIR(found.st_mode)) refuse_commons(path, "it is not a folder; name one");
  if (is_on_a_server(real)) {
    refuse_commons(path,
                   "it is on a network file system; have one made on each machine's own disk, such "
                   "as in /var/lib");
  }
  if (!may_be_root(found.st_uid)) {
    refuse_commons(path, fmt::format("its owner, user {}, could replace the other members' files; "
                                     "have it given to root with `chown root`",
                                     found.st_uid));
  }
  if (lets_writers_replace(found.st_mode)) {
    refuse_commons(path,
                   "one member could replace another's files; have root run `chmod +t` on it");
  }
  const auto lets_in_guests = [&](mode_t enter, mode_t write) {
    return (found.st_mode & (enter | write)) == enter;
  };
  if (lets_in_guests(S_IXGRP, S_IWGRP) || lets_in_guests(S_IXOTH, S_IWOTH)) {
    refuse_commons(path,
                   "users who may not write to it could reach its members; have root run "
                   "`chmod 3770` on it");
  }
  if (acl_lets_in_guests(real, found.st_mode)) {
    refuse_commons(path,
                   "its ACL lets users who may not write to it reach its members; have root run "
                   "`setfacl -b` and `chmod 3770` on it");
  }
  check_way_to(path, path);
  return real;
}

std::string usable_commons(const std::string& path) {
  std::string real = safe_commons(path);
  if (faccessat(AT_FDCWD, real.c_str(), R_OK | W_OK | X_OK, AT_EACCESS) != 0) {
    const std::string reason = std::generic_category().message(errno);
    refuse_commons(path, fmt::format("user {} cannot read and write it ({}); join its group and "
                                     "log in again, or for a container give --group-add",
                                     geteuid(), reason));
  }
  return real;
}

}  // namespace moorage::status
