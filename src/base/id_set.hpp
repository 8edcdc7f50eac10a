#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace moorage {

/// A set of CPU or memory-node numbers, written as the kernel writes them: "0-19,40-59".
class IdSet {
 public:
  static constexpr unsigned kMaxId = 16383;  // Twice the kernel's largest configuration.

  IdSet() = default;
  IdSet(std::initializer_list<unsigned> ids);

  /// Blank text is the empty set. Throws `RequestError`.
  [[nodiscard]] static IdSet parse(std::string_view text);
  [[nodiscard]] std::string str() const;

  /// To and from the bit masks of the kernel and NVML.
  [[nodiscard]] static IdSet from_mask(const std::vector<unsigned long>& words);
  [[nodiscard]] std::vector<unsigned long> mask() const;

  void insert(unsigned id);
  [[nodiscard]] bool contains(unsigned id) const;
  [[nodiscard]] bool empty() const { return ids_.empty(); }
  [[nodiscard]] std::size_t size() const { return ids_.size(); }
  [[nodiscard]] auto begin() const { return ids_.begin(); }
  [[nodiscard]] auto end() const { return ids_.end(); }

  [[nodiscard]] IdSet operator&(const IdSet& other) const;
  [[nodiscard]] IdSet operator|(const IdSet& other) const;
  [[nodiscard]] IdSet operator-(const IdSet& other) const;
  bool operator==(const IdSet&) const = default;

 private:
  std::vector<unsigned> ids_;  // Ascending.
};

}  // namespace moorage
