#include "records/profile.hpp"

#include <fmt/core.h>

#include "base/files.hpp"
#include "base/text.hpp"
#include "records/journal.hpp"

namespace moorage::status {

std::string profile_file_name(std::string_view timeline, std::uint64_t ordinal) {
  const std::string_view stem = timeline.substr(0, timeline.rfind('.'));
  return fmt::format("lines{}.dev{}.json", stem.substr(stem.find('-')), ordinal);
}

void write_profile(const std::string& path, const Profile& profile) {
  std::vector<std::string> lines;
  lines.reserve(profile.lines.size());
  for (const LineBytes& line : profile.lines) {
    lines.push_back(fmt::format(
        R"({{"place":{},"source":{},"live_bytes":{},"at_peak_bytes":{},"growth_bytes":{}}})",
        json_string(line.place), json_string(line.source), line.live_bytes, line.at_peak_bytes,
        line.growth_bytes));
  }
  std::vector<std::string> stacks;
  stacks.reserve(profile.stacks.size());
  for (const StackBytes& stack : profile.stacks) {
    std::vector<std::string> frames;
    frames.reserve(stack.frames.size());
    for (const std::string& frame : stack.frames) frames.push_back(json_string(frame));
    stacks.push_back(fmt::format(R"({{"frames":[{}],"live_bytes":{},"at_peak_bytes":{}}})",
                                 join(frames, ","), stack.live_bytes, stack.at_peak_bytes));
  }
  replace_file(path, path + ".draft",
               fmt::format("{{\"lines\":[\n{}],\n\"stacks\":[\n{}]}}\n", join(lines, ",\n"),
                           join(stacks, ",\n")),
               0666);
}

}  // namespace moorage::status
