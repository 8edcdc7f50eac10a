#include "driver/link/guard_link.hpp"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

namespace moorage {
namespace {

const GuardLink* find_link() {
  const auto* link = static_cast<const GuardLink*>(dlsym(RTLD_DEFAULT, "moorage_guard_link"));
  if (link == nullptr || std::strcmp(link->build, MOORAGE_LINK_BUILD) == 0) return link;
  Dl_info guard{};
  dladdr(link, &guard);
  std::fprintf(stderr,
               "moorage: the pool is of build %s and the guard (%s) of build %s, so the pool runs "
               "without it; start the program with the `moorage` command of the pool's "
               "installation\n",
               MOORAGE_LINK_BUILD, guard.dli_fname, link->build);
  return nullptr;
}

}  // namespace

const GuardLink* guard_link() {
  static const GuardLink* const link = find_link();
  return link;
}

}  // namespace moorage
