#include "front/view/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "base/error.hpp"
#include "base/text.hpp"
#include "front/cli/command.hpp"
#include "front/cli/printing.hpp"
#include "front/view/lines.hpp"
#include "front/view/run_directory.hpp"

namespace moorage::cli {
namespace {

/// Prints the file's name once it is written.
void write_output(const std::string& path, const std::string& text) {
  std::ofstream file{path};
  if (!file) {
    const std::string reason = std::generic_category().message(errno);
    throw RequestError{
        fmt::format("cannot write {}: {}; name another file with --output", quote(path), reason)};
  }
  if (!(file << text << std::flush)) throw_errno("cannot write " + quote(path));
  fmt::print("{}\n", printable(path));
}

void write_folded_stacks(const view::Run& run, std::filesystem::path beside) {
  const auto has_stacks = [](const view::Timeline& timeline) { return !timeline.profiles.empty(); };
  // A device or a pipe, such as /dev/stdout, has no place beside it.
  if (std::ranges::none_of(run.timelines, has_stacks) ||
      !std::filesystem::is_regular_file(std::filesystem::symlink_status(beside))) {
    return;
  }
  const std::string stem = beside.replace_extension();
  write_output(stem + ".peak.folded", view::folded_stacks(run, view::Moment::peak));
  write_output(stem + ".end.folded", view::folded_stacks(run, view::Moment::end));
}

int write_report(const Arguments& arguments) {
  const std::filesystem::path folder = arguments.operand;
  const std::vector<std::filesystem::path> runs = view::find_runs(folder);
  if (runs.size() > 1) {
    say(fmt::format("reporting on {}, the latest of {} runs; name another's folder to see it",
                    quote(runs.back().native()), runs.size()));
  }
  const view::Run run = view::read_run(runs.back());
  warn(run.damage);
  const std::string page = view::report_page(run);

  const std::string output = arguments.value("output").value_or(folder / "report.html");
  if (output == "-") {
    std::fputs(page.c_str(), stdout);
    return 0;
  }
  write_output(output, page);
  write_folded_stacks(run, output);
  return 0;
}

}  // namespace

Subcommand report_command() {
  return {
      .name = "report",
      .summary = "Write one HTML page about a run: memory, findings and placement",
      .example = "moorage run --log-dir logs -- python pipeline.py; moorage report logs",
      .operand = Flag{"logdir", "LOGDIR", "The folder given to --log-dir, or one run in it"},
      .flags = {{"output", "FILE", "Where to write; - is standard output [LOGDIR/report.html]"}},
      .run = write_report};
}

}  // namespace moorage::cli
