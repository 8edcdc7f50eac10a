#pragma once

#include <string>

// A process that cannot write to a watched folder must still tell the watcher, or silence would be
// taken for a clean run. So the watcher makes a mark for each kind of loss, and the process renames
// it: that needs no disk space, no descriptor and no memory.

namespace moorage::status {

enum class Loss {
  program,  ///< The start of a program is not in the log.
  record,   ///< A process's record is missing, or out of date.
  refusal,  ///< So is a record of the strict guard refusing a context.
};

/// Throws `Error`.
void make_loss_marks(const std::string& folder);
/// After a cleaner has removed them. The log of programs has gone for good, but processes publish
/// their records again. Throws `Error`.
void restore_loss_marks(const std::string& folder);
/// Safe between vfork and exec.
void note_loss(const char* folder, Loss loss) noexcept;
[[nodiscard]] bool has_lost(const std::string& folder, Loss loss);

/// What to tell the user when `folder` has lost something.
[[nodiscard]] std::string loss_text(const std::string& folder);

}  // namespace moorage::status
