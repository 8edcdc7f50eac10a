#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "base/descriptor.hpp"
#include "simulator/cuda/api.hpp"

namespace moorage::simulated {

constexpr std::uint64_t kGranularity = 2 << 20;

/// What an importing process must learn about exported memory.
struct Label {
  std::uint64_t bytes = 0;
  bool on_host = false;
  CUuuid device{};  ///< Unless `on_host`.
};

/// The bytes behind one allocation: part of a sparse in-memory file.
///
/// All of a process's storage starts in one file, so that thousands of pages cost one descriptor
/// and neighbouring pages one kernel mapping. Storage moves to a file of its own when it is first
/// shared, and then lives until the last process lets go of it.
class Storage {
 public:
  explicit Storage(const Label& label);
  /// Opens storage that `file()` exported. `fd` stays the caller's.
  explicit Storage(int fd);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  [[nodiscard]] const Label& label() const { return label_; }
  /// Replaces whatever is mapped at `address`.
  void map(std::uint64_t address, bool accessible) const;

  /// Also gives the part's memory back to the system.
  void zero(std::uint64_t offset, std::uint64_t bytes) const;
  /// Calls `visit(at, count)` for pieces of the part, counted from `offset`. The rest is zero.
  void visit_written(std::uint64_t offset, std::uint64_t bytes,
                     const std::function<void(std::uint64_t, std::uint64_t)>& visit) const;

  /// The file that holds this storage alone, or -1 before `separate`.
  [[nodiscard]] int file() const { return own_file_.get(); }
  /// Moves the bytes to a file of their own. Existing mappings must then be made again.
  void separate();

 private:
  [[nodiscard]] int backing_file() const;
  [[nodiscard]] off_t position(std::uint64_t offset) const;

  Label label_;
  std::uint64_t offset_ = 0;  ///< In the common file.
  Descriptor own_file_;
};

/// Takes inaccessible addresses from the process. `alignment` is a power of two.
[[nodiscard]] std::uint64_t reserve_addresses(std::uint64_t bytes, std::uint64_t alignment,
                                              std::uint64_t hint = 0);
void free_addresses(std::uint64_t address, std::uint64_t bytes);
/// Makes reserved addresses empty and inaccessible again.
void clear_addresses(std::uint64_t address, std::uint64_t bytes);
void protect_addresses(std::uint64_t address, std::uint64_t bytes, bool accessible);
/// Whether the process has memory mapped over the whole range.
[[nodiscard]] bool is_host_memory(std::uint64_t address, std::uint64_t bytes);
[[nodiscard]] std::uint64_t host_page_bytes();

inline void* as_pointer(std::uint64_t address) { return reinterpret_cast<void*>(address); }

}  // namespace moorage::simulated
