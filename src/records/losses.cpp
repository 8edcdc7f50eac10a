#include "records/losses.hpp"

#include <fcntl.h>

#include <array>
#include <cstring>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace moorage::status {
namespace {

// In the order of `Loss`.
constexpr std::array<std::string_view, 3> mark_names{"/programs.whole", "/records.whole",
                                                     "/refusals.whole"};

}  // namespace

void make_loss_marks(const std::string& folder) {
  for (const std::string_view name : mark_names) {
    const std::string path = folder + std::string{name};
    const Descriptor mark{open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)};
    if (!mark) throw_errno("cannot make " + quote(path));
  }
}

void note_loss(const char* folder, Loss loss) noexcept {
  const std::string_view name = mark_names[static_cast<std::size_t>(loss)];
  std::array<char, 1024> path{};
  const std::size_t length = std::strlen(folder);
  if (length + name.size() >= path.size()) return;
  std::memcpy(path.data(), folder, length);
  name.copy(&path[length], name.size());
  unlink(path.data());
}

bool has_lost(const std::string& folder, Loss loss) {
  // Asking for W_OK also finds a file system that has become read-only, where no mark can go.
  const std::string path = folder + std::string{mark_names.at(static_cast<std::size_t>(loss))};
  if (loss != Loss::refusal) return access(path.c_str(), W_OK) != 0;
  // A folder that somebody has removed whole is no proof of a refusal.
  return access(path.c_str(), F_OK) != 0 && access((folder + "/watcher.alive").c_str(), F_OK) == 0;
}

std::string loss_text(const std::string& folder) {
  return "the guard could not write all that it saw to " + quote(folder) +
         "; make room there, raise `ulimit -f`, or set MOORAGE_STATE_DIR";
}

}  // namespace moorage::status
