#include "job/torchrun/settings.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include "base/error.hpp"
#include "base/text.hpp"
#include "job/plan/options/defaults.hpp"

namespace moorage::torchrun {
namespace {

constexpr unsigned kMostNodes = 1'000'000;

unsigned whole_number(std::string_view flag, std::string_view text, unsigned least, unsigned most) {
  const auto value = parse_unsigned(trim(text));
  if (!value || *value < least || *value > most) {
    throw RequestError{fmt::format("--{}: {} will not do; give a whole number from {} to {}", flag,
                                   quote(text), least, most)};
  }
  return static_cast<unsigned>(*value);
}

Streams parse_streams(std::string_view flag, std::string_view text) {
  constexpr unsigned kBoth = 3;
  if (text.find(':') == std::string_view::npos) return {whole_number(flag, text, 0, kBoth)};
  Streams streams;
  for (const std::string& entry : split_list(text)) {
    const std::size_t colon = std::min(entry.find(':'), entry.size());
    streams.by_local_rank[whole_number(flag, entry.substr(0, colon), 0, kMostWorkersPerNode)] =
        whole_number(flag, entry.substr(std::min(colon + 1, entry.size())), 0, kBoth);
  }
  return streams;
}

class Settler {
 public:
  Settler(const CommandLine& line, const Environment& environment)
      : line_{line}, environment_{environment} {}

  Settings settle() && {
    settings_.standalone = has("standalone");
    settings_.role = value("role", "default");
    settings_.signals = value("signals-to-handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT");
    settings_.virtual_local_rank = has("virtual-local-rank");
    read_sizes();
    read_script_kind();
    find_need_of_torchrun();
    if (settings_.needs_torchrun_for.empty()) read_meeting_place();
    // A node's ranks follow from the other nodes' numbers of workers, which only a rendezvous can
    // learn. torchrun itself skips that step if this variable promises that they are all alike.
    need_torchrun(settings_.nodes > 1 && lookup(environment_, kIdenticalNodesVariable) != "1",
                  kSeveralNodes);
    read_request();
    if (settings_.needs_torchrun_for.empty()) {
      read_logging();
      warn_of_idle_flags();
    }
    return std::move(settings_);
  }

 private:
  [[nodiscard]] bool has(std::string_view flag) const { return line_.flags.contains(flag); }
  [[nodiscard]] std::string value(std::string_view flag, const char* otherwise = "") const {
    return lookup(line_.flags, flag).value_or(otherwise);
  }
  void need_torchrun(bool needed, std::string_view reason) {
    if (needed && settings_.needs_torchrun_for.empty()) settings_.needs_torchrun_for = reason;
  }

  void read_sizes() {
    const std::string nodes = value("nnodes", "1");
    const std::size_t colon = nodes.find(':');
    const unsigned least = whole_number("nnodes", nodes.substr(0, colon), 1, kMostNodes);
    settings_.nodes = whole_number("nnodes", nodes.substr(colon + 1), least, kMostNodes);
    need_torchrun(least != settings_.nodes, "a range of nodes");
    settings_.node_rank = whole_number("node-rank", value("node-rank", "0"), 0, kMostNodes);

    const std::string& workers = settings_.workers = trim(value("nproc-per-node", "1"));
    if (workers == "xpu") {
      need_torchrun(true, "--nproc-per-node xpu");
    } else if (workers != "gpu" && workers != "cpu" && workers != "auto") {
      const auto count = parse_unsigned(workers);
      if (!count || *count == 0 || *count > kMostWorkersPerNode) {
        throw RequestError{
            fmt::format("--nproc-per-node: {} will not do; give gpu, cpu, auto or 1 to {}",
                        quote(workers), kMostWorkersPerNode)};
      }
    }
  }

  void read_script_kind() {
    if (has("module") && has("no-python") && !has("run-path")) {
      throw RequestError{"--module runs Python and --no-python does not; leave one out"};
    }
    settings_.kind = has("run-path")    ? ScriptKind::run_path
                     : has("no-python") ? ScriptKind::program
                     : has("module")    ? ScriptKind::module
                                        : ScriptKind::file;
    if (const std::string method = value("start-method", "spawn");
        method != "spawn" && method != "fork" && method != "forkserver") {
      throw RequestError{
          fmt::format("--start-method: {} is not a choice; use one of: spawn, fork, forkserver",
                      quote(method))};
    }
    if (has("start-method") && has("run-path")) {
      settings_.warnings.emplace_back(
          "--start-method has no effect: each worker starts as a new program, so that it can be "
          "placed first");
    }
  }

  void find_need_of_torchrun() {
    need_torchrun(line_.added.contains("hand-over"), "--hand-over");
    const std::string backend = value("rdzv-backend", "static");
    need_torchrun(!settings_.standalone && backend != "static",
                  fmt::format("the {} rendezvous", printable(backend)));
    need_torchrun(settings_.standalone && settings_.nodes > 1, "--standalone with --nnodes");
    for (const char* flag :
         {"rdzv-conf", "logs-specs", "duplicate-stdout-filters", "duplicate-stderr-filters"}) {
      need_torchrun(!value(flag).empty(), fmt::format("--{}", flag));
    }
    need_torchrun(value("event-log-handler", "null") != "null", "--event-log-handler");
    const std::string binding = value("numa-binding", "node");
    need_torchrun(binding != "node" && binding != "exclusive",
                  "--numa-binding " + printable(binding));
    need_torchrun(lookup(environment_, "TORCHELASTIC_ENABLE_FILE_TIMER") == "1",
                  "TORCHELASTIC_ENABLE_FILE_TIMER");
    need_torchrun(environment_.contains("TORCHELASTIC_HEALTH_CHECK_PORT"),
                  "TORCHELASTIC_HEALTH_CHECK_PORT");
  }

  void read_request() {
    OptionValues given = line_.added;
    given.erase("hand-over");
    given.erase("as-worker");
    if (has("numa-binding")) {
      if (given.contains("bind")) {
        throw RequestError{"--bind and --numa-binding both choose CPUs; leave one out"};
      }
      given["bind"] = !settings_.needs_torchrun_for.empty() ? "none"
                      : value("numa-binding") == "node"     ? "node"
                                                            : "cores";
    }
    if (has("max-restarts")) given["max-restarts"] = value("max-restarts");
    if (!value("log-dir").empty()) given["log-dir"] = value("log-dir");

    OptionValues& values = settings_.options =
        options::with_defaults(given, Scope::job, environment_).values;
    const std::vector<Flag> taken = added_flags();
    std::erase_if(values, [&](const auto& entry) {
      return entry.first != "max-restarts" && entry.first != "log-dir" &&
             std::ranges::count(taken, entry.first, &Flag::name) == 0;
    });
    settings_.logging.folder = lookup(values, "log-dir").value_or("");
    if (settings_.logging.folder == "/dev/null") values.erase("log-dir");
    Request& request = settings_.request = parse_request(values);
    if (!values.contains("share")) request.share = everything_to_share();
    if (!values.contains("grace")) request.supervision.grace = std::chrono::seconds{30};
    count_free_devices(request);
  }

  /// Every worker sees all the job's GPUs, so a job must not list free ones that it leaves to
  /// others.
  void count_free_devices(Request& request) const {
    const auto workers = parse_unsigned(settings_.workers);
    if (!workers || request.gpus_per_worker == kEveryGpu || request.devices.size() != 1 ||
        lower(request.devices.front()) != "free") {
      return;
    }
    const std::uint64_t seats = (*workers + request.workers_per_gpu - 1) / request.workers_per_gpu;
    request.devices = {fmt::format("free:{}", seats * request.gpus_per_worker.value_or(1))};
  }

  void read_meeting_place() {
    if (settings_.standalone) {
      settings_.master_addr = value("local-addr");
      settings_.node_rank = 0;
      return;
    }
    if (settings_.node_rank >= settings_.nodes) {
      throw RequestError{fmt::format("--node-rank {} is not below --nnodes {}; nodes count from 0",
                                     settings_.node_rank, settings_.nodes)};
    }
    settings_.run_id = value("rdzv-id", "none");
    std::string host{trim(value("master-addr", "127.0.0.1"))};
    std::optional<std::string> port = lookup(line_.flags, "master-port");
    const std::string endpoint{trim(value("rdzv-endpoint"))};
    if (!endpoint.empty()) {
      const std::size_t colon = endpoint.rfind(':');
      if (colon == std::string::npos || endpoint.ends_with(']')) {
        throw RequestError{
            fmt::format("--rdzv-endpoint: {} has no port; write HOST:PORT", quote(endpoint))};
      }
      host = endpoint.substr(0, colon);
      port = endpoint.substr(colon + 1);
    }
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    if (host.empty() || host.find_first_of(" \t\r\n/,[]") != std::string::npos) {
      throw RequestError{fmt::format("--{}: {} is not a host; give node 0's name or address",
                                     endpoint.empty() ? "master-addr" : "rdzv-endpoint",
                                     quote(host))};
    }
    settings_.master_addr = host;
    if (!port && settings_.nodes == 1) return;
    // On one node, port 0 stands for any.
    const unsigned number = whole_number(endpoint.empty() ? "master-port" : "rdzv-endpoint",
                                         port.value_or("29500"), settings_.nodes > 1, 65535);
    if (number != 0) settings_.master_port = number;
  }

  void read_logging() {
    Logging& logging = settings_.logging;
    logging.redirects = parse_streams("redirects", value("redirects", "0"));
    logging.tee = parse_streams("tee", value("tee", "0"));
    for (const std::string& rank : split_list(value("local-ranks-filter"))) {
      logging.shown_ranks.insert(whole_number("local-ranks-filter", rank, 0, kMostNodes));
    }
    logging.tag_template =
        lookup(environment_, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").value_or("");
    if (logging.tag_template.empty()) logging.tag_template = "[${role_name}${local_rank}]:";
  }

  /// Those that a variable set are left alone: a cluster's operator sets them for every job.
  void warn_of_idle_flags() {
    const auto idle = [&](std::string_view flag, bool is_idle, std::string_view reason) {
      if (!is_idle || !has(flag) || environment_.contains(variable_for(flag))) return;
      settings_.warnings.push_back(fmt::format("--{} has no effect{}", flag, reason));
    };
    idle("monitor-interval", true, ": moorage learns of a worker's exit at once");
    idle("start-method", !has("run-path"), " without --run-path, as under torchrun");
    idle("local-addr", !settings_.standalone, " in the static rendezvous, as under torchrun");
    for (const char* flag : {"rdzv-backend", "rdzv-endpoint", "rdzv-id", "node-rank"}) {
      idle(flag, settings_.standalone, " with --standalone, as under torchrun");
    }
    for (const char* flag : {"master-addr", "master-port"}) {
      idle(flag, settings_.standalone || !value("rdzv-endpoint").empty(),
           " with --standalone or --rdzv-endpoint, as under torchrun");
    }
  }

  const CommandLine& line_;
  const Environment& environment_;
  Settings settings_;
};

}  // namespace

bool Streams::has(unsigned local_rank, int fd) const {
  const auto own = by_local_rank.find(local_rank);
  return ((own == by_local_rank.end() ? of_all : own->second) & static_cast<unsigned>(fd)) != 0;
}

Settings settle(const CommandLine& line, const Environment& environment) {
  return Settler{line, environment}.settle();
}

std::vector<int> stop_signals(Settings& settings) {
  static const std::map<std::string, int> known{
      {"SIGTERM", SIGTERM}, {"SIGINT", SIGINT},   {"SIGHUP", SIGHUP},   {"SIGQUIT", SIGQUIT},
      {"SIGUSR1", SIGUSR1}, {"SIGUSR2", SIGUSR2}, {"SIGALRM", SIGALRM}, {"SIGXCPU", SIGXCPU},
      {"SIGCONT", SIGCONT}, {"SIGURG", SIGURG},   {"SIGPWR", SIGPWR},   {"SIGWINCH", SIGWINCH},
      {"SIGABRT", SIGABRT}};
  std::vector<int> numbers;
  for (const std::string& name : split_list(settings.signals)) {
    if (known.contains(name)) {
      numbers.push_back(known.at(name));
    } else {
      settings.warnings.push_back(fmt::format(
          "--signals-to-handle: {} is not a signal that moorage can pass on; write names such as "
          "SIGUSR1",
          quote(name)));
    }
  }
  return numbers;
}

}  // namespace moorage::torchrun
