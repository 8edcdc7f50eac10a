#include "job/torchrun/programs.hpp"

#include <unistd.h>

#include <filesystem>

#include "base/files.hpp"
#include "base/text.hpp"

namespace moorage::torchrun {
namespace {

using Path = std::filesystem::path;

std::optional<std::string> program_in(const std::string& folders, const char* name) {
  for (const std::string_view folder : split(folders, ':')) {
    std::string file = Path{folder} / name;
    if (!folder.empty() && access(file.c_str(), X_OK) == 0) return file;
  }
  return std::nullopt;
}

std::string search_path(const Environment& environment) {
  return lookup(environment, "PATH").value_or("") + ':' +
         Path{this_program()}.parent_path().string();
}

/// torchrun starts workers with its own interpreter. Its first line names that, unless the path
/// is too long for such a line; the interpreter is then the one beside it.
std::string find_python(const Environment& environment) {
  if (const auto chosen = lookup(environment, "PYTHON_EXEC")) return *chosen;
  std::string folders = search_path(environment);
  if (const auto torchrun = installed_torchrun(environment)) {
    std::error_code broken_link;
    const Path script = std::filesystem::canonical(*torchrun, broken_link);
    const std::string head = read_regular_file(script, 4096).value_or("");
    const std::string_view line = split(head, '\n').front();
    const Path named = line.starts_with("#!") ? split(trim(line.substr(2)), ' ').front() : "";
    if (named.filename().string().starts_with("python")) return named;
    if (named.filename() != "env") folders = script.parent_path().string() + ':' + folders;
  }
  return program_in(folders, "python3").value_or("python");
}

}  // namespace

std::string this_program() { return std::filesystem::canonical("/proc/self/exe"); }

std::optional<std::string> installed_torchrun(const Environment& environment) {
  return program_in(search_path(environment), "torchrun");
}

Command worker_command(ScriptKind kind, const Command& script, const Environment& environment) {
  if (kind == ScriptKind::program) return script;
  Command command{find_python(environment), "-u"};
  if (kind == ScriptKind::module) command.emplace_back("-m");
  if (kind == ScriptKind::run_path) {
    command.insert(command.end(), {"-c",
                                   "import runpy, sys; del sys.argv[0]; "
                                   "runpy.run_path(sys.argv[0], run_name='__main__')"});
  }
  command.insert(command.end(), script.begin(), script.end());
  return command;
}

}  // namespace moorage::torchrun
