#include "guard/preload/alias.hpp"

#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <string_view>

namespace moorage::guard {
namespace {

using Path = std::array<char, PATH_MAX>;

constinit Path state_folder{};
constinit Path alias{};
constinit Path installation{};  ///< Empty if the guard was not loaded through a link.

}  // namespace

void remember_alias() noexcept {
  Dl_info library{};
  if (dladdr(&alias, &library) == 0 || library.dli_fname == nullptr) return;
  // STATE/home-HASH/lib/libmoorage_guard.so
  const std::string_view file = library.dli_fname;
  const std::string_view link = file.substr(0, file.rfind("/lib/"));
  const std::size_t slash = link.rfind('/');
  if (link.size() >= PATH_MAX || !link.substr(slash + 1).starts_with("home-")) return;
  link.copy(alias.data(), link.size());
  link.copy(state_folder.data(), slash);
  const int saved_errno = errno;
  if (readlink(alias.data(), installation.data(), PATH_MAX - 1) < 0) errno = saved_errno;
}

void restore_alias() noexcept {
  if (installation.front() == '\0') return;
  const int saved_errno = errno;
  mkdir(state_folder.data(), 0700);
  struct stat found{};
  if (lstat(state_folder.data(), &found) == 0 && S_ISDIR(found.st_mode) &&
      found.st_uid == geteuid()) {
    [[maybe_unused]] const int exists_or_failed = symlink(installation.data(), alias.data());
  }
  errno = saved_errno;
}

}  // namespace moorage::guard
