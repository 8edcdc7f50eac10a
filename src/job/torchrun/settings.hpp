#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "job/torchrun/command_line.hpp"

namespace moorage::torchrun {

inline constexpr const char* kIdenticalNodesVariable = "TORCH_ELASTIC_WORKER_IDENTICAL";
/// The value of `Settings::needs_torchrun_for` that the variable does away with.
inline constexpr const char* kSeveralNodes = "the agreement on ranks between nodes";

/// Which streams --redirects or --tee names: bit 1 is standard output, and bit 2 standard error.
struct Streams {
  unsigned of_all = 0;
  std::map<unsigned, unsigned> by_local_rank;

  [[nodiscard]] bool has(unsigned local_rank, int fd) const;
};

struct Logging {
  std::string folder;  ///< Empty for a temporary one; /dev/null for none.
  Streams redirects;
  Streams tee;
  std::set<unsigned> shown_ranks;  ///< Empty for all.
  std::string tag_template;
};

enum class ScriptKind { file, module, program, run_path };

/// What a command line asks for, checked.
struct Settings {
  std::string workers;  ///< A number, or what to count: "gpu", "cpu", "auto" or another device.
  unsigned nodes = 1;   ///< The most, if a range was given.
  unsigned node_rank = 0;
  bool standalone = false;
  std::string master_addr;              ///< Empty for this host's name.
  std::optional<unsigned> master_port;  ///< Nothing if any will do.
  std::string run_id;                   ///< Empty for a random one.
  std::string role;
  ScriptKind kind = ScriptKind::file;
  std::string signals;  ///< As torchrun passes them on to workers.
  bool virtual_local_rank = false;
  Logging logging;
  OptionValues options;  ///< moorage's own, with the user's defaults.
  Request request;       ///< What they say.

  /// What the job needs that only torchrun itself has; empty if moorage can run it alone.
  std::string needs_torchrun_for;
  std::vector<std::string> warnings;
};

/// Throws `RequestError`.
[[nodiscard]] Settings settle(const CommandLine& line, const Environment& environment);

/// The numbers of the signals in `settings` that end the job; it warns of other names.
[[nodiscard]] std::vector<int> stop_signals(Settings& settings);

}  // namespace moorage::torchrun
