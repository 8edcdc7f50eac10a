#include "view/report.hpp"

#include <fmt/core.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/command.hpp"
#include "cli/printing.hpp"
#include "view/run_directory.hpp"

namespace moorage::cli {
namespace {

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
  std::ofstream file{output};
  if (!file) {
    const std::string reason = std::generic_category().message(errno);
    throw RequestError{
        fmt::format("cannot write {}: {}; name another file with --output", quote(output), reason)};
  }
  if (!(file << page << std::flush)) throw_errno("cannot write " + quote(output));
  fmt::print("{}\n", printable(output));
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
