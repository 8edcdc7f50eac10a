#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/site.hpp"

// CPython's stacks, read from its memory and never with the GIL: our callers are inside CUDA or an
// allocator, and may hold a lock for which the GIL's owner is waiting.

namespace moorage {

using Address = std::uintptr_t;
struct PythonLayout;

/// The little of CPython that can be used without the GIL.
class PythonApi {
 public:
  /// `find` gives a global symbol, or null.
  explicit PythonApi(void* (*find)(const char* name));

  /// Null unless the process is running CPython 3.10 to 3.15, with the GIL.
  [[nodiscard]] const PythonLayout* layout() const;
  /// Whether the process has Python, and is shutting it down.
  [[nodiscard]] bool is_finalizing() const {
    return is_initialized_ != nullptr && is_initialized_() == 0;
  }
  /// The calling thread's state, or 0. Needs a layout.
  [[nodiscard]] Address this_thread() const { return this_thread_(); }

 private:
  friend class PythonReader;

  int (*is_initialized_)();
  const char* (*version_)();
  Address (*this_thread_)();
  Address (*main_interpreter_)();
  Address (*newest_thread_)(Address);
  Address code_type_;
  mutable std::atomic<const PythonLayout*> layout_{};
};

/// A frame as two numbers, which is enough to recognise it.
struct RawFrame {
  Address code;
  Address instruction;
};

/// Only one multiplication waits for the last frame's result, so a deep stack hashes quickly.
[[nodiscard]] constexpr std::uint64_t mixed(std::uint64_t hash, std::uint64_t value) {
  value *= 0xbf58476d1ce4e5b9;
  return hash * 0x9e3779b97f4a7c15 + (value ^ value >> 32);
}

/// A copy of what a code object says.
struct PythonCode {
  std::string file;
  std::string function;
  std::string file_letters;  ///< As Python stores them.
  std::string line_table;
  int first_line = 0;

  bool operator==(const PythonCode&) const = default;
};

class PythonReader {
 public:
  enum class Access {
    direct,   ///< Only for the calling thread's own frames, which cannot go away meanwhile.
    checked,  ///< By way of a pipe, so that a stale pointer is an error and not a crash.
  };

  /// `api` must have a layout.
  PythonReader(const PythonApi& api, Access access);

  /// `wanted` if that thread still exists, else the oldest; 0 if there is none.
  [[nodiscard]] Address thread_or_main(Address wanted);
  /// Fills in the thread's frames, innermost first, and returns those that it filled.
  [[nodiscard]] std::span<RawFrame> walk(Address thread, std::span<RawFrame> frames);
  /// Of the frames that `walk` last gave. It is worked out while each next frame is being fetched.
  [[nodiscard]] std::uint64_t hash_of_walk() const { return hash_; }
  /// Nothing for the import machinery, and for a frame that only marks a call from C.
  [[nodiscard]] std::optional<PythonCode> code_of(const RawFrame& frame);
  /// Whether the frame runs `code`. Python reuses the address of code that it has freed.
  [[nodiscard]] bool runs(const RawFrame& frame, const PythonCode& code);
  [[nodiscard]] Frame resolve(const RawFrame& frame, const PythonCode& code) const;

 private:
  /// Empty if any of it cannot be read. It lasts until the next call.
  [[nodiscard]] std::string_view bytes(Address address, std::size_t count) {
    return access_ == Access::checked ? checked_bytes(address, count)
                                      : direct_bytes(address, count);
  }
  [[nodiscard]] static std::string_view direct_bytes(Address address, std::size_t count) {
    return address < kLowestAddress ? std::string_view{}
                                    : std::string_view{reinterpret_cast<char*>(address), count};
  }
  [[nodiscard]] std::string_view checked_bytes(Address address, std::size_t count);
  /// Zero if it cannot be read.
  template <typename Value = Address>
  [[nodiscard]] Value at(Address base, int offset) {
    Value value{};
    const std::string_view copy = bytes(base + static_cast<Address>(offset), sizeof value);
    if (copy.size() == sizeof value) std::memcpy(&value, copy.data(), copy.size());
    return value;
  }
  /// A string object's letters, and the bytes that each takes.
  [[nodiscard]] std::pair<std::string_view, std::size_t> letters_at(Address object);
  [[nodiscard]] std::string_view line_table_of(Address code);

  static constexpr Address kLowestAddress = 4096;  ///< A member of a null pointer is below it.

  const PythonApi& api_;
  const PythonLayout& layout_;
  Access access_;
  Descriptor reader_;
  Descriptor writer_;
  std::string copy_;
  std::uint64_t hash_ = 0;
};

}  // namespace moorage
