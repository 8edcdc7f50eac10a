#include <cstdio>

#include "base/error.hpp"
#include "front/cli/command.hpp"
#include "front/cli/full_screen.hpp"
#include "front/doctor/lookout.hpp"
#include "front/view/scroller.hpp"

namespace moorage::cli {
namespace {

int show_live(doctor::Lookout& lookout, view::Snapshot snapshot) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds interval{1};
  FullScreen terminal;
  view::Scroller scroller;
  for (Clock::time_point due = Clock::now() + interval;;) {
    FullScreen::show(scroller.draw(snapshot, FullScreen::screen()));
    const FullScreen::Input input =
        terminal.wait(std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now()));
    if (input.exit_status) return *input.exit_status;
    if (!scroller.press(input.keys)) return 0;
    if (Clock::now() < due) continue;
    snapshot = lookout.look();
    due = Clock::now() + interval;
  }
}

int show_workers(const Arguments& arguments) {
  const bool json = arguments.has("json");
  const bool prometheus = arguments.has("prometheus");
  if (json && prometheus) throw RequestError{"--json and --prometheus are two forms; choose one"};
  doctor::Lookout lookout;
  const view::Snapshot snapshot = lookout.look();
  if (!json && !prometheus && !arguments.has("once") && FullScreen::is_possible()) {
    return show_live(lookout, snapshot);
  }
  const std::string text = json         ? view::as_json(snapshot)
                           : prometheus ? view::as_prometheus(snapshot)
                                        : view::as_table(snapshot, {});
  std::fputs(text.c_str(), stdout);
  return 0;
}

}  // namespace

Subcommand top_command() {
  return {.name = "top",
          .summary = "Show the GPUs, and your workers' memory by library, live; q quits",
          .example = "moorage top",
          .flags = {{"once", "", "Print the table once, even on a terminal"},
                    json_flag,
                    {"prometheus", "", "Print Prometheus's text format"}},
          .run = show_workers};
}

}  // namespace moorage::cli
