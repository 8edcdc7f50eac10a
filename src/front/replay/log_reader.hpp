#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "front/replay/line_reader.hpp"

namespace moorage {

/// One allocation or free. Slots are reused, so there are as many as blocks were ever live at once.
struct Operation {
  std::uint64_t bytes = 0;  ///< Zero for a free.
  std::uint64_t line = 0;
  std::uint32_t slot = 0;
  std::uint32_t stream = 0;  ///< Numbered as they appear; 0 is the default stream.
};

/// Reads an allocation log in RMM's CSV format, as written or as a spreadsheet saved it again.
/// Throws `RequestError`, with the line, for a damaged one.
class LogReader {
 public:
  static constexpr std::uint64_t kMostTitleLines = 100;
  /// Further streams share these numbers.
  static constexpr std::uint32_t kMostStreams = 1024;

  explicit LogReader(ByteSource source);

  [[nodiscard]] std::optional<Operation> next();

  [[nodiscard]] std::uint64_t peak_live_bytes() const { return peak_live_bytes_; }
  [[nodiscard]] std::size_t slots() const { return slots_; }
  /// About rows that were passed over.
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  struct Block {
    std::uint64_t bytes;
    std::uint64_t line;
    std::uint32_t slot;
  };
  struct Columns {
    std::size_t action = 0;
    std::size_t pointer = 0;
    std::size_t size = 0;
    std::optional<std::size_t> stream;
  };

  [[nodiscard]] bool take_header(std::string_view line);
  [[nodiscard]] std::optional<Operation> take_row(std::string_view line);
  [[nodiscard]] std::uint32_t stream_number(std::string_view text);
  [[noreturn]] void refuse(std::string_view column, std::string_view value,
                           std::string_view remedy) const;

  LineReader lines_;
  char separator_ = ',';
  Columns columns_;
  std::vector<std::string_view> cells_;
  std::unordered_map<std::uint64_t, Block> live_;
  std::vector<std::uint32_t> spare_slots_;
  std::uint32_t slots_ = 0;
  std::map<std::string, std::uint32_t, std::less<>> streams_;
  std::uint64_t live_bytes_ = 0;
  std::uint64_t peak_live_bytes_ = 0;
  std::uint64_t unmatched_frees_ = 0;
  std::uint64_t failures_ = 0;
  std::uint64_t cut_line_ = 0;
};

}  // namespace moorage
