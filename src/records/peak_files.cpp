#include "records/peak_files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>

#include <cstring>

#include "base/descriptor.hpp"
#include "base/files.hpp"
#include "base/text.hpp"

namespace moorage::status {

std::uint64_t* map_peak_file(const std::string& folder, const std::string& timeline,
                             std::uint64_t ordinal, std::size_t count) {
  const std::string path = fmt::format("{}/{}@{}.peak", folder, ordinal, timeline);
  const Descriptor file{open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
  // Written out, because a store to a hole in a file on a full disk raises SIGBUS.
  const std::string zeros(count * sizeof(std::uint64_t), '\0');
  if (!file || write_quietly(file.get(), zeros) != 0) return nullptr;
  void* mapping = mmap(nullptr, zeros.size(), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  return mapping == MAP_FAILED ? nullptr : static_cast<std::uint64_t*>(mapping);
}

std::vector<LastPeak> read_peak_files(const std::string& folder) {
  std::vector<LastPeak> peaks;
  for (const std::string& name : entries_of(folder)) {
    const std::vector<std::string_view> parts = split(name, '@');
    if (parts.size() != 2 || !name.ends_with(".peak")) continue;
    LastPeak peak{.timeline = std::string{parts[1].substr(0, parts[1].rfind('.'))},
                  .ordinal = parse_unsigned(parts[0]).value_or(0)};
    const auto bytes = read_regular_file(join({folder, name}, "/"), sizeof peak.bytes);
    if (!bytes || bytes->size() != sizeof peak.bytes) continue;
    std::memcpy(&peak.bytes, bytes->data(), sizeof peak.bytes);
    peaks.push_back(std::move(peak));
  }
  return peaks;
}

}  // namespace moorage::status
