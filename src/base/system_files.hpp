#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace moorage {

/// The kernel's /sys, /proc and /dev: the real ones, a copy under some folder, or simulated ones.
/// Paths are absolute, as on the machine. Whatever cannot be read is absent.
class SystemFiles {
 public:
  using Contents = std::map<std::string, std::string>;

  explicit SystemFiles(std::filesystem::path root = "/") : root_{std::move(root)} {}
  explicit SystemFiles(Contents contents) : contents_{std::move(contents)} {}

  /// Without the white space around it.
  [[nodiscard]] std::optional<std::string> read(const std::string& path) const;
  /// The entries of a folder that are numbers, in rising order.
  [[nodiscard]] std::vector<unsigned> numbered(const std::string& folder) const;
  [[nodiscard]] bool can_open_device(const std::string& path) const;

 private:
  std::filesystem::path root_;
  std::optional<Contents> contents_;
};

}  // namespace moorage
