#include "status/files.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <memory>

#include "base/descriptor.hpp"

namespace moorage::status {

std::optional<std::string> read_regular_file(const std::string& path, std::size_t most) {
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)};
  struct stat kind{};
  if (!file || fstat(file.get(), &kind) != 0 || !S_ISREG(kind.st_mode)) return {};
  // Files in /proc report no size, so this reads to the end. The buffer is on the heap, because
  // the guard runs on other people's threads, whose stacks may be small.
  constexpr std::size_t chunk = 16 << 10;
  std::string text;
  while (text.size() < most) {
    const std::size_t had = text.size();
    text.resize(std::min(most, had + chunk));
    const ssize_t got = read(file.get(), text.data() + had, text.size() - had);
    if (got < 0) return {};
    text.resize(had + static_cast<std::size_t>(got));
    if (got == 0) break;
  }
  return text;
}

std::vector<std::string> entries_of(const std::string& directory) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing{opendir(directory.c_str()), closedir};
  if (!listing) return names;
  while (const dirent* entry = readdir(listing.get())) {
    std::string name = entry->d_name;
    if (name != "." && name != "..") names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace moorage::status
