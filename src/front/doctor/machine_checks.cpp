#include "front/doctor/machine_checks.hpp"

#include <fmt/core.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <array>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "job/launch/installation.hpp"
#include "job/machine/discover/survey.hpp"
#include "records/commons_folder.hpp"
#include "records/directory.hpp"

namespace moorage::doctor {
namespace {

Check check_state_directory() {
  try {
    const std::string state = status::state_directory();
    struct statvfs disk{};
    const bool full = statvfs(state.c_str(), &disk) == 0 && disk.f_blocks > 0 && disk.f_bfree == 0;
    if (full || access(state.c_str(), W_OK) != 0) {
      return {Check::Level::problem, "state",
              state + (full ? " is on a full disk" : " is read-only") +
                  "; set MOORAGE_STATE_DIR to a folder that you can write"};
    }
    return {Check::Level::ok, "state", state + " is private to this user"};
  } catch (const Error& error) {
    return {Check::Level::problem, "state", error.what()};
  }
}

Check check_commons(const std::string& path) {
  try {
    const std::string folder = status::usable_commons(path);
    const std::size_t files = entries_of(folder).size();
    if (files > status::kMostFilesInCommons) {
      return {Check::Level::problem, "commons",
              fmt::format("{} has {} files, and members look at only {}; have root remove some",
                          printable(folder), files, status::kMostFilesInCommons)};
    }
    return {Check::Level::ok, "commons",
            printable(folder) + " is open to this user, and no member can replace another's files"};
  } catch (const Error& error) {
    return {Check::Level::problem, "commons", error.what()};
  }
}

}  // namespace

std::string_view name_of(Check::Level level) {
  constexpr std::array kNames{"ok", "note", "problem"};
  return kNames.at(static_cast<std::size_t>(level));
}

MachineChecks check_machine(const std::optional<std::string>& commons) {
  const Survey found = survey(Detail::launch);
  Checks checks = check_gpus(found);
  for (const std::string& warning : found.warnings) {
    checks.push_back({Check::Level::note, "machine", warning});
  }
  for (Check& check : check_variables(found)) checks.push_back(std::move(check));
  checks.push_back(check_state_directory());
  if (commons) checks.push_back(check_commons(*commons));
  for (Check& check : check_features()) checks.push_back(std::move(check));
  if (has_python_package()) {
    for (Check& check : check_bridges()) checks.push_back(std::move(check));
  }
  return {found.inventory.name, found.inventory.simulated, std::move(checks)};
}

}  // namespace moorage::doctor
