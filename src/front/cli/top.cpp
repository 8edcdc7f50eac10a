#include <algorithm>
#include <cstdio>
#include <tuple>

#include "base/error.hpp"
#include "base/text.hpp"
#include "front/cli/command.hpp"
#include "front/cli/full_screen.hpp"
#include "front/cli/origins.hpp"
#include "front/cli/printing.hpp"
#include "front/doctor/lookout.hpp"
#include "front/view/scroller.hpp"
#include "job/machine/discover/occupancy.hpp"
#include "memory/sharing/targets.hpp"
#include "records/commons_folder.hpp"

namespace moorage::cli {
namespace {

std::vector<view::MemberPool> members_of(const std::string& commons) {
  std::vector<view::MemberPool> pools;
  if (commons.empty()) return pools;
  status::Renumbering renumbering;
  for (const peers::Neighbour& one : peers::Neighbourhood{commons}.members()) {
    const peers::Card card = peers::renumbered(one.card, renumbering);
    pools.push_back({.user = user_name(*one.member),
                     .pid = card.pid_namespace == 0 ? std::optional{card.pid} : std::nullopt,
                     .uuid = "GPU-" + printable(peers::text_in(card.uuid)),
                     .simulated = card.simulation != 0,
                     .live_bytes = card.holdings.live,
                     .held_bytes = card.holdings.held,
                     .host_bytes = card.host_bytes_in_use});
  }
  std::ranges::sort(pools, {},
                    [](const auto& pool) { return std::tie(pool.user, pool.pid, pool.uuid); });
  return pools;
}

int show_live(doctor::Lookout& lookout, const std::string& commons, view::Snapshot snapshot) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kInterval{1};
  FullScreen terminal;
  view::Scroller scroller;
  for (Clock::time_point due = Clock::now() + kInterval;;) {
    FullScreen::show(scroller.draw(snapshot, FullScreen::screen()));
    const FullScreen::Input input =
        terminal.wait(std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now()));
    if (input.exit_status) return *input.exit_status;
    if (!scroller.press(input.keys)) return 0;
    if (Clock::now() < due) continue;
    snapshot = lookout.look(members_of(commons));
    due = Clock::now() + kInterval;
  }
}

int show_workers(const Arguments& arguments) {
  const bool json = arguments.has("json");
  const bool prometheus = arguments.has("prometheus");
  if (json && prometheus) throw RequestError{"--json and --prometheus are two forms; choose one"};
  const std::string commons = commons_of(arguments).value_or("");
  try {
    if (!commons.empty()) static_cast<void>(status::usable_commons(commons));
  } catch (const RequestError& error) {
    // A default must not keep a user from seeing their own programs.
    if (arguments.has("commons")) throw;
    warn({error.what()});
  }
  doctor::Lookout lookout;
  const view::Snapshot snapshot = lookout.look(members_of(commons));
  if (!json && !prometheus && !arguments.has("once") && FullScreen::is_possible()) {
    return show_live(lookout, commons, snapshot);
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
                    kJsonFlag,
                    {"prometheus", "", "Print Prometheus's text format"},
                    {"commons", "DIR", "Also show the pools of this commons' other members"}},
          .run = show_workers};
}

}  // namespace moorage::cli
