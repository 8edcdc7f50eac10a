#pragma once

#include <string>
#include <vector>

#include "base/environment.hpp"

namespace moorage {

/// Strings in the form that `exec` takes for its arguments and its environment.
class ArgumentVector {
 public:
  explicit ArgumentVector(std::vector<std::string> strings) : strings_{std::move(strings)} {
    for (std::string& text : strings_) pointers_.push_back(text.data());
    pointers_.push_back(nullptr);
  }
  explicit ArgumentVector(const Environment& environment)
      : ArgumentVector{assignments(environment)} {}
  ArgumentVector(const ArgumentVector&) = delete;
  ArgumentVector& operator=(const ArgumentVector&) = delete;

  [[nodiscard]] char** get() { return pointers_.data(); }

 private:
  static std::vector<std::string> assignments(const Environment& environment) {
    std::vector<std::string> list;
    for (const auto& [name, value] : environment) list.emplace_back(name).append("=").append(value);
    return list;
  }

  std::vector<std::string> strings_;
  std::vector<char*> pointers_;
};

}  // namespace moorage
