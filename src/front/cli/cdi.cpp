#include <fmt/core.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/home.hpp"
#include "base/text.hpp"
#include "front/cli/command.hpp"
#include "front/cli/origins.hpp"
#include "front/cli/printing.hpp"
#include "front/doctor/machine_checks.hpp"
#include "records/commons_folder.hpp"
#include "records/directory.hpp"

namespace moorage::cli {
namespace {

nlohmann::ordered_json cdi_mount(const std::string& host_path, const std::string& inner_path,
                                 bool is_writable) {
  return {{"hostPath", host_path},
          {"containerPath", inner_path},
          {"options", {"bind", is_writable ? "rw" : "ro", "nosuid", "nodev"}}};
}

int print_cdi(const Arguments& arguments) {
  using Json = nlohmann::ordered_json;
  const std::string state = status::state_directory();
  const std::string command = std::filesystem::canonical("/proc/self/exe");
  // The command and the home are mounted apart, since a wheel keeps them apart.
  Json edits{
      {"env",
       Json::array({"LD_AUDIT=" MOORAGE_CONTAINER_PREFIX "/lib/moorage/lib/libmoorage_entry.so",
                    "MOORAGE_STATE_DIR=" MOORAGE_CONTAINER_PREFIX "/state"})},
      {"mounts", Json::array({cdi_mount(command, MOORAGE_CONTAINER_PREFIX "/bin/moorage", false),
                              cdi_mount(home(), MOORAGE_CONTAINER_PREFIX "/lib/moorage", false),
                              cdi_mount(state, MOORAGE_CONTAINER_PREFIX "/state", true)})}};
  // At the host's path, so that the same options serve inside and outside.
  if (const auto commons = commons_of(arguments)) {
    edits["mounts"].push_back(cdi_mount(status::safe_commons(*commons), *commons, true));
  }
  // The oldest version that has all of these fields, so that old engines read it too.
  const Json file{{"cdiVersion", "0.3.0"},
                  {"kind", "moorage.local/runtime"},
                  {"devices", Json::array({{{"name", "all"}, {"containerEdits", edits}}})}};
  try {
    fmt::print("{}\n", file.dump(2));
  } catch (const Json::type_error&) {
    throw Error{fmt::format("a CDI file holds only UTF-8; rename whichever of {}, {} and {} is not",
                            quote(command), quote(home().string()), quote(state))};
  }

  if (const doctor::Check check = doctor::check_containers();
      check.level != doctor::Check::Level::ok) {
    warn({check.text});
  }
  if (state.starts_with("/tmp/")) {
    warn(
        {fmt::format("no container will start once a reboot or a cleaner has removed {}; set "
                     "MOORAGE_STATE_DIR to a lasting folder, here and for the host's programs",
                     quote(state))});
  }
  return 0;
}

}  // namespace

Subcommand cdi_command() {
  return {
      .name = "cdi",
      .summary = "Print a CDI file, so that --device puts a container under moorage",
      .example = "moorage cdi > /etc/cdi/moorage.json",
      .flags = {{"commons", "DIR", "Also mount this folder, for containers with --commons DIR"}},
      .run = print_cdi};
}

}  // namespace moorage::cli
