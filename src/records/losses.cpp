#include "records/losses.hpp"

#include <fcntl.h>

#include <array>
#include <cstdio>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace moorage::status {
namespace {

// In the order of `Loss`.
constexpr std::array<std::string_view, 3> kMarkNames{"/programs", "/records", "/refusals"};
constexpr std::string_view kWhole = ".whole";
constexpr std::string_view kLost = ".lost";

/// Not a string, which could not be made between vfork and exec. Empty if it is too long.
std::array<char, 1024> mark_path(std::string_view folder, Loss loss, std::string_view ending) {
  const std::string_view name = kMarkNames[static_cast<std::size_t>(loss)];
  std::array<char, 1024> path{};
  if (folder.size() + name.size() + ending.size() >= path.size()) return path;
  char* next = path.data();
  for (const std::string_view part : {folder, name, ending}) next += part.copy(next, part.size());
  return path;
}

bool is_marked_lost(const std::string& folder, Loss loss) {
  return access(mark_path(folder, loss, kLost).data(), F_OK) == 0;
}

void make_mark(const std::string& folder, Loss loss) {
  const Descriptor mark{
      open(mark_path(folder, loss, kWhole).data(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)};
  if (!mark) throw_errno("cannot make a file in " + quote(folder));
}

}  // namespace

void make_loss_marks(const std::string& folder) {
  for (const Loss loss : {Loss::program, Loss::record, Loss::refusal}) make_mark(folder, loss);
}

void restore_loss_marks(const std::string& folder) {
  for (const Loss loss : {Loss::record, Loss::refusal}) {
    if (!is_marked_lost(folder, loss)) make_mark(folder, loss);
  }
}

void note_loss(const char* folder, Loss loss) noexcept {
  const auto whole = mark_path(folder, loss, kWhole);
  if (std::rename(whole.data(), mark_path(folder, loss, kLost).data()) != 0) unlink(whole.data());
}

bool has_lost(const std::string& folder, Loss loss) {
  // A refusal fails the job, so a mark that a cleaner may have removed is no proof of one.
  if (loss == Loss::refusal) return is_marked_lost(folder, loss);
  // Asking for W_OK also finds a file system that has become read-only, where no mark can change.
  return access(mark_path(folder, loss, kWhole).data(), W_OK) != 0;
}

std::string loss_text(const std::string& folder) {
  return "the guard could not write all that it saw to " + quote(folder) +
         "; make room there, raise `ulimit -f`, or set MOORAGE_STATE_DIR";
}

}  // namespace moorage::status
