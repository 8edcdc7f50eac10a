#include "base/home.hpp"

#include <dlfcn.h>
#include <link.h>

#include <vector>

#include "base/error.hpp"

namespace moorage {
namespace {

namespace fs = std::filesystem;

fs::path own_file() {
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_file), &info, reinterpret_cast<void**>(&map),
          RTLD_DL_LINKMAP);
  // The main program's entry has an empty name.
  const bool in_library = map != nullptr && map->l_name[0] != '\0';
  return fs::canonical(in_library ? map->l_name : "/proc/self/exe");
}

fs::path find_home() {
  const fs::path file = own_file();
  const fs::path folder = file.parent_path();
  const fs::path prefix = folder.parent_path();
  // In turn: the extension module, a library in lib/, the build tree or `pip --target`, and
  // `cmake --install`.
  std::vector candidates{folder, prefix, prefix / "moorage", prefix / "lib/moorage"};
  for (const char* lib : {"lib", "lib64"}) {
    std::error_code missing;
    for (const auto& entry : fs::directory_iterator{prefix / lib, missing}) {
      if (!entry.path().filename().string().starts_with("python3")) continue;
      candidates.push_back(entry.path() / "site-packages/moorage");
      candidates.push_back(entry.path() / "dist-packages/moorage");
    }
  }
  for (const fs::path& candidate : candidates) {
    std::error_code unreadable;
    if (fs::exists(candidate / "lib/moorage.version", unreadable)) return candidate;
  }
  throw Error{"cannot find moorage's libraries near " + file.string() + "; install it again"};
}

}  // namespace

const fs::path& home() {
  static const fs::path found = find_home();
  return found;
}

}  // namespace moorage
