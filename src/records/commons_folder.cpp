#include "records/commons_folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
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

/// Whoever could rename a folder or a link on the way could put a folder of their own in its place.
void check_way_to(const std::string& path, const std::string& named) {
  for (std::size_t end = 0; end != std::string::npos;) {
    const std::string step = path.substr(0, std::max<std::size_t>(end, 1));
    end = end == path.size() ? std::string::npos : std::min(path.find('/', end + 1), path.size());
    struct stat found{};
    const bool is_safe = lstat(step.c_str(), &found) == 0 && !lets_writers_replace(found.st_mode) &&
                         (found.st_uid == geteuid() || may_be_root(found.st_uid));
    if (is_safe) continue;
    refuse_commons(named, fmt::format("a user could replace it by way of {}; have it made where "
                                      "only root can write, such as in /var/lib",
                                      quote(step)));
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
  check_way_to(path, path);
  check_way_to(real, path);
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
