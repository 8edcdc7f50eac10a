#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

// Which programs ran with the guard, and which without. A guarded process notes each program that
// it starts, and the guard notes its own arrival in each. A start with no arrival is a program that
// nobody watched, whatever the cause: a cleared environment, static linking, another user.

namespace moorage::status {

enum class ProgramEvent : char {
  exec = 'x',         ///< This process is about to become the program.
  exec_failed = 'f',  ///< It did not.
  spawn = 's',        ///< Another process is the program; it may have noted its arrival already.
  arrival = 'a',
};

/// The log of a watched folder, or of none.
class ProgramLog {
 public:
  constexpr ProgramLog() = default;
  /// `folder` and `rank` may be null.
  ProgramLog(const char* folder, const char* rank) noexcept;

  explicit operator bool() const { return folder_[0] != '\0'; }
  /// Safe between vfork and exec. It keeps `errno`.
  void note(ProgramEvent event, long pid, const char* program) const noexcept;

 private:
  char folder_[512] = {};
  char rank_[16] = {};
};

struct UnseenProgram {
  std::uint64_t pid = 0;  ///< 0 if it is not known.
  std::optional<std::uint64_t> rank;
  std::string program;
};

struct Sightings {
  std::uint64_t guarded_programs = 0;
  std::set<std::uint64_t> guarded_ranks;
  std::vector<UnseenProgram> unseen;
  bool complete = true;  ///< False if a line could not be written; the limit is 16 MiB.
};

[[nodiscard]] Sightings read_sightings(const std::string& folder);

}  // namespace moorage::status
