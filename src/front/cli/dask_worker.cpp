#include <unistd.h>

#include <filesystem>
#include <string>

#include "base/home.hpp"
#include "front/cli/command.hpp"
#include "job/launch/process.hpp"

namespace moorage::cli {
namespace {

namespace fs = std::filesystem;

/// "python3.12" if the package was installed for that version.
std::string interpreter_name() {
  if (fs::exists(home() / "_core.abi3.so")) {
    // This module serves many versions, so only a path such as lib/python3.12/site-packages tells.
    const std::string folder = fs::canonical(home()).parent_path().parent_path().filename();
    return folder.starts_with("python3") ? folder : "python3";
  }
  constexpr std::string_view kPrefix = "_core.cpython-3";
  for (const auto& entry : fs::directory_iterator{home()}) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    return "python3." +
           name.substr(kPrefix.size(), name.find('-', kPrefix.size()) - kPrefix.size());
  }
  throw Error{"this moorage was built without its Python package; install it with pip"};
}

/// That of the environment which holds this command, else the first on PATH.
std::string interpreter() {
  const std::string name = interpreter_name();
  const fs::path beside = fs::canonical("/proc/self/exe").parent_path() / name;
  return access(beside.c_str(), X_OK) == 0 ? beside.string() : name;
}

int start_workers(const Arguments& arguments) {
  // The package's folder is added in case it is a build tree, which no interpreter knows.
  Command command{interpreter(), "-c",
                  "import sys; sys.path.append(sys.argv.pop(1)); "
                  "from moorage.dask._main import main; sys.exit(main())",
                  home().parent_path()};
  command.insert(command.end(), arguments.command.begin(), arguments.command.end());
  const Placement here{current_environment()};
  check_command(command, here.environment);
  become(command, here);
}

}  // namespace

Subcommand dask_worker_command() {
  return {.name = "dask-worker",
          .summary = "Join a Dask scheduler with one placed worker per GPU",
          .command = TakesCommand::verbatim,
          .run = start_workers};
}

}  // namespace moorage::cli
