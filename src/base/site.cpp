#include "base/site.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <set>
#include <string_view>

#include "base/files.hpp"
#include "base/mutex.hpp"
#include "base/text.hpp"

namespace moorage {
namespace {

using Names = std::set<std::string, std::less<>>;

/// The files and folders directly in `folder` that an installer lists as its own.
Names read_installed_names(const std::string& folder) {
  constexpr std::size_t kLongestRecord = 16 << 20;
  Names names;
  for (const std::string& entry : entries_of(folder)) {
    if (!entry.ends_with(".dist-info")) continue;
    const std::string record =
        read_regular_file(folder + entry + "/RECORD", kLongestRecord).value_or("");
    for (const std::string_view row : split(record, '\n')) {
      names.emplace(row.substr(0, row.find_first_of("/,")));
    }
  }
  return names;
}

/// `folder` ends with a slash. What it holds is read once.
bool is_installed_in(std::string_view folder, std::string_view name) {
  constexpr std::size_t kMostFolders = 4096;
  // Never destroyed. The mutex is only tried, because a fork may have left it locked.
  struct Known {
    Mutex<Rank::leaf> mutex;
    std::map<std::string, Names, std::less<>> folders;
  };
  static auto* const known = new Known;
  if (const std::unique_lock lock{known->mutex, std::try_to_lock}) {
    const auto found = known->folders.find(folder);
    if (found != known->folders.end()) return found->second.contains(name);
  }
  Names names = read_installed_names(std::string{folder});
  const bool is_installed = names.contains(name);
  if (const std::unique_lock lock{known->mutex, std::try_to_lock}) {
    if (known->folders.size() == kMostFolders) known->folders.clear();
    known->folders.emplace(folder, std::move(names));
  }
  return is_installed;
}

/// The path below site-packages, or below any other folder that it was installed in; or "".
std::string_view installed_path(std::string_view file) {
  for (const std::string_view folder : {"/site-packages/", "/dist-packages/"}) {
    const std::size_t at = file.rfind(folder);
    if (at != std::string_view::npos) return file.substr(at + folder.size());
  }
  if (!file.starts_with('/')) return {};
  for (std::size_t at = 0; at != std::string_view::npos; at = file.find('/', at + 1)) {
    const std::string_view rest = file.substr(at + 1);
    const std::string_view name = rest.substr(0, rest.find('/'));
    if (name.empty() || name.starts_with('.')) continue;
    if (is_installed_in(file.substr(0, at + 1), name)) return rest;
  }
  return {};
}

}  // namespace

bool is_users(const Frame& frame) {
  for (const std::string_view folder : {"/lib/python3", "/lib64/python3"}) {
    if (frame.file.find(folder) != std::string::npos) return false;
  }
  return installed_path(frame.file).empty() && !frame.file.starts_with("<frozen ");
}

const Frame* Site::user_frame() const {
  // Code with no file is the user's under `python -c`, but libraries generate such code too.
  const Frame* without_file = nullptr;
  const Frame* with_file = nullptr;
  for (const Frame& frame : frames) {
    if (!is_users(frame)) continue;
    if (!frame.file.starts_with('<')) {
      with_file = &frame;
    } else if (without_file == nullptr || without_file + 1 == &frame) {
      without_file = &frame;
    }
  }
  return with_file != nullptr ? with_file : without_file;
}

const Frame* Site::package_frame() const {
  const Frame* user = user_frame();
  for (auto frame = frames.rbegin(); frame != frames.rend() && &*frame != user; ++frame) {
    if (!installed_path(frame->file).empty()) return &*frame;
  }
  return nullptr;
}

std::vector<Frame> Site::imports() const {
  std::vector<Frame> chain;
  std::ranges::copy_if(frames, std::back_inserter(chain), [](const Frame& frame) {
    return frame.function == "<module>" && !frame.file.starts_with('<');
  });
  return chain;
}

std::string place_of(const Frame& frame) {
  const std::string_view installed = installed_path(frame.file);
  return (installed.empty() ? frame.file : std::string{installed}) + ":" +
         std::to_string(frame.line);
}

std::string source_line(const Frame& frame) {
  constexpr std::size_t kLongestFile = 4 << 20;
  constexpr std::size_t kLongestLine = 160;
  if (frame.file.starts_with('<')) return "";
  const std::string text = read_regular_file(frame.file, kLongestFile).value_or("");
  const std::vector<std::string_view> lines = split(text, '\n');
  if (frame.line == 0 || frame.line > lines.size()) return "";
  std::string_view line = lines[frame.line - 1];
  if (line.starts_with("\xef\xbb\xbf")) line.remove_prefix(3);
  return std::string{trim(line).substr(0, kLongestLine)};
}

std::string package_of(const Frame& frame) {
  const std::string_view installed = installed_path(frame.file);
  return std::string{installed.substr(0, installed.find_first_of("/."))};
}

bool is_communication_library(std::string_view file_name) {
  constexpr std::array kPrefixes{"libnccl", "libnvshmem",  "libuct", "libucp",    "libucc",
                                 "libmpi",  "libopen-pal", "mca_",   "libfabric", "libnixl"};
  return std::ranges::any_of(kPrefixes,
                             [&](const char* one) { return file_name.starts_with(one); });
}

}  // namespace moorage
