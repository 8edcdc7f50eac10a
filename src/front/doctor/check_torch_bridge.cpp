// Whether the allocator for PyTorch compiles against the installed version.

#include <fmt/core.h>
#include <sys/wait.h>

#include <array>
#include <cstdio>

#include "base/home.hpp"
#include "base/text.hpp"
#include "front/doctor/machine_checks.hpp"

namespace moorage::doctor {
namespace {

namespace fs = std::filesystem;

constexpr int torch_is_absent = 3;
constexpr int python_is_absent = 127;

std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string{letter};
  return word + '\'';
}

/// That of the virtual environment that the command is installed in, or else the one on PATH.
std::string python() {
  std::error_code absent;
  const fs::path beside = fs::read_symlink("/proc/self/exe", absent).parent_path() / "python3";
  return fs::exists(beside, absent) ? beside.string() : "python3";
}

}  // namespace

Check check_torch_bridge() {
  // From the root, so that the working directory's own modules are not imported.
  const std::string command = fmt::format(
      "cd / && PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{} {} -m moorage.adapters.torch_bridge "
      "2>&1 </dev/null",
      shell_word(home().parent_path().string()), shell_word(python()));
  // NOLINTNEXTLINE(bugprone-command-processor): both of the words put in are quoted.
  FILE* output = popen(command.c_str(), "re");
  if (output == nullptr) return {Check::Level::note, "PyTorch", "unknown: cannot start a shell"};
  std::string text;
  std::array<char, 4096> chunk{};
  while (std::fgets(chunk.data(), chunk.size(), output) != nullptr) text += chunk.data();
  const int ending = pclose(output);
  const int status = WIFEXITED(ending) ? WEXITSTATUS(ending) : 1;

  std::vector<std::string> lines;
  for (const std::string_view line : split(trim(text), '\n')) lines.emplace_back(trim(line));
  if (status == python_is_absent) return {Check::Level::note, "PyTorch", "there is no python3"};
  if (status == 0) return {Check::Level::ok, "PyTorch", lines.back()};
  if (status == torch_is_absent) return {Check::Level::note, "PyTorch", lines.back()};
  // A compiler's complaint begins with what matters, and a traceback ends with it.
  if (lines.size() > 4) lines = {lines[0], lines[1], "...", lines.back()};
  return {Check::Level::problem, "PyTorch", join(lines, " ")};
}

}  // namespace moorage::doctor
