#include "parsers/rules.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/bytes.hpp"
#include "base/files.hpp"
#include "base/id_set.hpp"
#include "base/size.hpp"
#include "base/text.hpp"
#include "front/replay/log_reader.hpp"
#include "front/replay/prediction.hpp"
#include "front/view/lines.hpp"
#include "front/view/report.hpp"
#include "front/view/run_directory.hpp"
#include "front/view/scroller.hpp"
#include "front/view/workers.hpp"
#include "job/machine/machine_file.hpp"
#include "job/machine/visibility.hpp"
#include "job/plan/options/defaults.hpp"
#include "job/plan/selection.hpp"
#include "job/plan/task.hpp"
#include "job/torchrun/log_folder.hpp"
#include "memory/sharing/members.hpp"
#include "memory/sharing/requests.hpp"
#include "memory/sharing/targets.hpp"
#include "runtime/ipc/notes.hpp"
#include "runtime/ipc/tickets.hpp"
#include "scratch_folder.hpp"

namespace moorage {
namespace {

void require(bool holds, const std::string& rule) {
  if (!holds) throw std::logic_error{"broken rule: " + rule};
}

void require_printable(std::string_view text) {
  for (const std::string_view line : split(text, '\n')) {
    require(printable(line) == line, "output cannot steer a terminal: " + printable(line));
  }
}

/// The result, or nothing if the parser refused in the one way that it may.
template <typename Parse>
auto unless_refused(Parse parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const RequestError& error) {
    require_printable(error.what());
    require(std::string_view{error.what()}.size() < 4_KiB, "a refusal is short");
    return std::nullopt;
  }
}

bool try_size(std::string_view input) {
  const auto size = unless_refused([&] { return Size::parse(input); });
  if (!size) return false;
  const std::uint64_t bytes = size->of(80_GiB).value();
  require(bytes <= (size->is_share() ? 80_GiB : std::uint64_t{1} << 60), "a size is in range");
  require(size->of(std::nullopt).has_value() != size->is_share(), "only a share needs the whole");
  require(Size::parse(" " + lower(input) + "\r\n").of(80_GiB) == bytes, "case and blanks are moot");
  require(Size::parse(std::to_string(bytes) + "B").of(1) == bytes, "bytes read back exactly");
  return true;
}

bool try_id_set(std::string_view input) {
  const auto set = unless_refused([&] { return IdSet::parse(input); });
  if (!set) return false;
  require(std::ranges::adjacent_find(*set, std::greater_equal{}) == set->end(), "ids ascend");
  require(set->empty() || *std::prev(set->end()) <= IdSet::kMaxId, "ids are in range");
  require(IdSet::parse(set->str()) == *set, "the text reads back");
  require(IdSet::from_mask(set->mask()) == *set, "the mask reads back");
  return true;
}

void check_visibility(const Inventory& machine, const Environment& environment) {
  const std::vector<Device> all = devices_of(machine);
  for (const Visibility& seen :
       {cuda_visibility(machine, environment), hip_visibility(machine, environment)}) {
    require(!seen.invalid || seen.devices.empty(), "an invalid list shows nothing");
    for (const Device& device : seen.devices) {
      require(std::ranges::count(all, device) == 1, "a visible device is the machine's");
      require(std::ranges::count(seen.devices, device) == 1, "a device is visible once");
    }
    for (const std::string& warning : seen.warnings) require_printable(warning);
  }
}

/// The input is the values of four variables, a line for each.
bool try_visibility(std::string_view input) {
  static const std::vector machines{load_machine("dgx-1"), load_machine("dgx-a100-mig-mixed"),
                                    load_machine("workstation-mixed"), load_machine("mi300x-8gpu")};
  const std::vector<std::string_view> values = split(input, '\n');
  Environment environment;
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
                           "CUDA_DEVICE_ORDER"}) {
    if (environment.size() < values.size()) environment.emplace(name, values[environment.size()]);
  }
  for (const Inventory& machine : machines) check_visibility(machine, environment);
  return std::ranges::any_of(machines, [&](const Inventory& machine) {
    return !cuda_visibility(machine, environment).devices.empty();
  });
}

bool try_machine_file(std::string_view input) {
  const auto machine = unless_refused([&] { return machine_from_json(input); });
  if (!machine) return false;
  const std::string written = to_json(*machine);
  require(to_json(machine_from_json(written)) == written, "a machine reads back");
  check_visibility(*machine, {});
  return true;
}

/// The size of each block that is allocated, negated when it is freed.
std::vector<std::int64_t> read_log(std::string_view input, std::size_t piece) {
  LogReader reader{[&](char* buffer, std::size_t capacity) {
    const std::size_t size = input.copy(buffer, std::min(capacity, piece));
    input.remove_prefix(size);
    return size;
  }};
  std::vector<std::int64_t> changes;
  std::vector<std::int64_t> slots;
  std::int64_t live = 0;
  std::int64_t peak = 0;
  while (const auto operation = reader.next()) {
    require(operation->stream < LogReader::kMostStreams, "streams are in range");
    if (operation->slot == slots.size()) slots.push_back(0);
    std::int64_t& slot = slots.at(operation->slot);
    require((slot == 0) != (operation->bytes == 0), "a slot is allocated and freed in turn");
    live += changes.emplace_back(static_cast<std::int64_t>(operation->bytes) - slot);
    slot = static_cast<std::int64_t>(operation->bytes);
    peak = std::max(peak, live);
  }
  require(reader.peak_live_bytes() == static_cast<std::uint64_t>(peak), "the peak is the log's");
  return changes;
}

bool try_allocation_log(std::string_view input) {
  const auto whole = unless_refused([&] { return read_log(input, 1_MiB); });
  require(whole == unless_refused([&] { return read_log(input, 7); }), "a pipe reads like a file");
  return whole.has_value();
}

bool try_access_log(std::string_view input) {
  ByteSource source = [&](char* buffer, std::size_t capacity) {
    const std::size_t size = input.copy(buffer, std::min<std::size_t>(capacity, 50));
    input.remove_prefix(size);
    return size;
  };
  const auto says_so = unless_refused([&] { return is_access_log(source); });
  const auto log = says_so ? unless_refused([&] { return read_accesses(source); }) : std::nullopt;
  if (!log) return false;
  require(*says_so, "a log that can be read is recognised");
  for (const std::string& warning : log->warnings) require_printable(warning);
  // Larger ones are as right, but slow to play.
  const auto rehearsal = log->peak_live_bytes < 1_GiB
                             ? unless_refused([&] { return rehearse(*log, 8_MiB, 1e9); })
                             : std::nullopt;
  if (!rehearsal) return true;
  const Prediction cost = predict(*rehearsal, paging::Mode::paged);
  require(least_traffic(*rehearsal) <= cost.paged_in_bytes + cost.in_place_bytes,
          "no policy beats the least possible");
  require(std::isfinite(cost.slowdown) && cost.slowdown > 0.999, "paging never saves time");
  return true;
}

void check_page(std::string_view page) {
  static const std::set<std::string_view> tags = [] {
    const auto names = split(
        "!doctype html head meta title style body main header h1 h2 h3 p b i span div dl dt dd "
        "article details summary ul li table tr th td pre svg path text circle",
        ' ');
    return std::set(names.begin(), names.end());
  }();
  require_printable(page);
  for (std::string_view tag : split(page.substr(1), '<')) {
    tag = tag.substr(0, tag.find('>'));
    if (tag.starts_with('/')) tag.remove_prefix(1);
    require(tags.contains(tag.substr(0, tag.find(' '))), "the page's tags are its own");
    const bool is_shape = tag.starts_with("path") || tag.starts_with("circle");
    require(!is_shape || (tag.find("nan") == tag.npos && tag.find("inf") == tag.npos),
            "coordinates are numbers");
  }
}

constexpr std::array run_files{"run.json", "plan.json", "events.jsonl", "timeline-1.jsonl",
                               "lines-1.dev0.json"};

/// The input is a run's five files, with a form feed between them.
bool try_run_directory(std::string_view input) {
  static ScratchFolder folder;
  std::vector<std::string_view> contents = split(input, '\f');
  contents.resize(run_files.size());
  for (std::size_t i = 0; i < run_files.size(); ++i) {
    // Truncating a file makes some file systems write it out.
    std::filesystem::remove(folder.path() / run_files.at(i));
    folder.write(run_files.at(i), std::string{contents[i]});
  }
  const auto run = unless_refused([] { return view::read_run(folder.path()); });
  if (!run) return false;
  for (const std::string& fault : run->damage) require_printable(fault);
  check_page(view::report_page(*run));
  require_printable(view::folded_stacks(*run, view::Moment::peak));
  return run->damage.empty();
}

bool try_status_record(std::string_view input) {
  const auto process = status::decode(input);
  if (!process) return false;
  require(status::decode(status::encode(*process)) == process, "a record reads back");
  const view::Snapshot snapshot = view::join_records({*process}, {*process});
  for (const std::string& text :
       {view::as_table(snapshot, {}), view::as_json(snapshot), view::as_prometheus(snapshot)}) {
    require_printable(text);
  }
  return true;
}

bool try_keys(std::string_view input) {
  view::Snapshot snapshot;
  snapshot.workers.resize(8);
  view::Scroller scroller;
  const view::Screen screen{.rows = 1 + input.size() % 11};
  for (const char key : input.substr(0, 32)) {
    if (!scroller.press({&key, 1})) return false;
    const auto lines = std::ranges::count(scroller.draw(snapshot, screen), '\n');
    require(std::cmp_equal(lines, screen.rows), "a long table fills the screen exactly");
  }
  // No mutation is likely to type a q, so keys that end inside a sequence count as refused too.
  return !scroller.press("q");
}

/// What was read is accepted again as plain options, which know nothing of files or quotes.
bool are_usable(const std::optional<std::vector<options::Setting>>& settings) {
  if (!settings) return false;
  for (const options::Setting& setting : *settings) {
    require_printable(setting.origin);
    if (setting.name == options::kConfigOption) continue;
    OptionValues values{{"log-dir", "logs"}};
    values[setting.name] = setting.value;
    require(unless_refused([&] { return parse_request(values); }).has_value(),
            "a bad value is refused where its line is known");
  }
  return true;
}

bool try_config(std::string_view input) {
  const auto read = [](const std::string& text) {
    return unless_refused([&] { return options::parse_config(text, "job.toml"); });
  };
  std::string windows = "\xEF\xBB\xBF";
  for (const char letter : input) windows += letter == '\n' ? "\r\n" : std::string{letter};
  const auto config = read(std::string{input});
  require(input.starts_with('\xEF') || windows.size() > 64_KiB || read(windows) == config,
          "a file from Windows reads the same");
  if (!config) return false;
  for (const std::string& warning : config->warnings) require_printable(warning);
  return are_usable(config->settings);
}

bool try_options_variable(std::string_view input) {
  return are_usable(unless_refused([&] { return options::parse_variable(input); }));
}

/// The input is a command line, with a space between words.
bool try_torchrun_line(std::string_view input) {
  const Environment values{{"local_rank", "3"}};
  require(torchrun::substitute(torchrun::escape(input), values) == input, "escaped text stays");
  const std::vector<std::string_view> pieces = split(input, ' ');
  const std::vector<std::string> words{pieces.begin(), pieces.end()};
  const auto line = unless_refused([&] { return torchrun::parse_command_line(words, {}); });
  if (!line || line->wants_help || line->added.contains("config")) return false;
  require(line->script.back() == words.back() || words.back() == "--", "arguments pass through");
  const auto settings = unless_refused([&] { return torchrun::settle(*line, {}); });
  if (!settings) return false;
  require(!settings->needs_torchrun_for.empty() || settings->node_rank < settings->nodes,
          "a node is within its job");
  return true;
}

bool try_error_file(std::string_view input) {
  const std::string error = torchrun::describe_error(input);
  require_printable(error);
  return !error.empty();
}

bool try_device_list(std::string_view input) {
  static const Inventory machine = load_machine("dgx-a100-mig-mixed");
  const auto chosen = unless_refused(
      [&] { return select_devices({machine, whole_machine(machine)}, split_list(input)); });
  require(!chosen || !chosen->devices.empty(), "a choice is never empty");
  return chosen.has_value();
}

/// The input is a launcher's variables, one NAME=VALUE on each line.
bool try_task(std::string_view input) {
  Environment variables;
  for (const std::string_view line : split(input, '\n')) {
    const std::size_t equals = line.find('=');
    variables.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
  const auto task = unless_refused([&] { return find_task(variables); }).value_or(std::nullopt);
  require(!task || task->local_rank < task->local_size.value_or(kMostWorkersPerNode),
          "a task is within its node");
  return task.has_value();
}

template <typename Fixed>
std::string text_of(const Fixed& bytes) {
  return {reinterpret_cast<const char*>(&bytes), sizeof bytes};
}

/// Cut short, or filled with zeros.
template <typename Fixed>
Fixed fixed_from(std::string_view input) {
  Fixed bytes{};
  input.copy(reinterpret_cast<char*>(&bytes), sizeof bytes);
  return bytes;
}

void require_mappable(const peers::Ticket& ticket, std::uint64_t block_bytes) {
  require(ticket.offset < ticket.bytes && block_bytes <= ticket.bytes - ticket.offset,
          "a block lies within its pages");
  require(ticket.is_plain() || ticket.bytes % 2_MiB == 0, "a ticket is for whole pages");
}

bool try_ticket(std::string_view input) {
  const auto bytes = fixed_from<moorage_ticket>(input);
  const auto ticket = peers::decode(bytes);
  if (!ticket) return false;
  require_mappable(*ticket, 1);
  require(text_of(peers::encode(*ticket)) == text_of(bytes), "a ticket is written as it was read");
  return true;
}

bool try_legacy_handle(std::string_view input) {
  const auto bytes = fixed_from<CUipcMemHandle>(input);
  const auto handle = peers::decode(bytes);
  if (!handle) return false;
  require(!handle->ticket.is_plain() && handle->block_bytes > 0, "a handle is for some memory");
  require_mappable(handle->ticket, handle->block_bytes);
  require(text_of(peers::encode(*handle)) == text_of(bytes), "a handle is written as it was read");
  return true;
}

bool try_page_note(std::string_view input) {
  const auto note = peers::decode_note(input);
  if (!note) return false;
  require(peers::encode(*note) == input, "a note has one spelling");
  require(note->page_bytes.size() <= kDescriptorsPerMessage, "a note's pages fit in one message");
  require(note->kind != peers::Note::Kind::pages || !note->page_bytes.empty(),
          "each batch brings an import nearer its end");
  for (const std::uint64_t bytes : note->page_bytes) {
    require(bytes > 0 && bytes % 2_MiB == 0, "a page can be mapped");
  }
  return true;
}

bool try_request(std::string_view input) {
  const auto request = peers::decode_request(input);
  if (!request) return false;
  require(peers::encode(*request) == input, "a request has one spelling");
  require(std::max({request->bytes, request->held, request->may_owe}) <= peers::kMostBytes,
          "sizes can be summed");
  return true;
}

bool try_answer(std::string_view input) {
  const auto answer = peers::decode_answer(input);
  if (!answer) return false;
  require(printable(answer->text) == answer->text, "an answer cannot steer a terminal");
  require(answer->bytes <= peers::kMostBytes, "sizes can be summed");
  return true;
}

bool try_card(std::string_view input) {
  const auto card = peers::decode_card(input);
  if (!card) return false;
  require(printable(card->name()) == card->name(), "a name cannot steer a terminal");
  require(std::max({card->host_claim(), card->holdings.held, card->loans.owed[0].bytes}) <=
              peers::kMostBytes,
          "sizes can be summed");
  if (card->pid == 0 || card->pid_namespace != 0) return true;
  require(peers::find_targets({{.card = *card}}, std::to_string(card->pid)).size() == 1,
          "a pool is found by its process id");
  return true;
}

/// The input is a request and an answer, each after its length in one byte, and then a card.
bool try_member(std::string_view input) {
  const auto next = [&input] {
    const std::size_t size = input.empty() ? 0 : static_cast<unsigned char>(input.front());
    const std::string_view message = input.substr(input.empty() ? 0 : 1, size);
    input.remove_prefix(std::min(input.size(), 1 + size));
    return message;
  };
  auto request = peers::decode_request(next());
  if (request) request = peers::member_request(*request);
  require(!request || (request->kind < peers::PeerRequest::Kind::trim &&
                       request->kind != peers::PeerRequest::Kind::lend_host),
          "a member can only ask for GPU memory");
  if (const auto answer = peers::decode_answer(next())) {
    const peers::Answer believed = peers::member_answer(*answer, 1_GiB);
    require(believed.text.empty() && believed.bytes < 2_GiB, "an answer is only a modest size");
  }
  const peers::Clock::time_point now{std::chrono::hours{1}};
  const std::uint64_t id = fixed_from<peers::Card>(input).id;
  require(!peers::decode_member_card(input, peers::name_in_commons(id + 1), 7, now),
          "a card has its file's name for its id");
  const auto card = peers::decode_member_card(input, peers::name_in_commons(id), 7, now);
  if (!card) return false;
  require(card->name().ends_with("(user 7)") && peers::text_in(card->job).empty(),
          "a member is named only by the owner of its file");
  require(std::ranges::count(card->cgroups, 0U) == std::ssize(card->cgroups),
          "a member is in none of our cgroups");
  require(card->is_silent(now + std::chrono::minutes{1}), "a card cannot stay fresh by itself");
  require(std::max(card->holdings.live, card->holdings.held) <= peers::kMostBytes,
          "sizes can be summed");
  return request.has_value();
}

std::string sample_of_member() {
  std::string text;
  for (const std::string& message :
       {peers::encode(
            peers::PeerRequest{.kind = peers::PeerRequest::Kind::lend_live, .bytes = 1_GiB}),
        peers::encode(peers::Answer{.bytes = 4_GiB, .text = "pid 7"})}) {
    text.append(1, static_cast<char>(message.size())).append(message);
  }
  return text + text_of(peers::Card{.holdings = {.written_at = UINT64_MAX, .held = 1_GiB},
                                    .id = 9,
                                    .command = peers::padded<256>("python a.py"),
                                    .cgroups = {3}});
}

std::string source_file(const std::string& name) {
  return read_regular_file(MOORAGE_SOURCE_DIR "/" + name, 1_MiB).value();
}

std::string sample_run() {
  const std::string folder = "tests/data/run-version-1/";
  std::vector<std::string> files;
  for (const char* name : {"run.json", "plan.json", "events.jsonl"}) {
    files.push_back(source_file(folder + name));
  }
  for (const std::string& name : entries_of(MOORAGE_SOURCE_DIR "/" + folder)) {
    if (name.starts_with("timeline-")) files.push_back(source_file(folder + name));
  }
  const std::string profile = R"json({
    "lines": [{"place": "a.py:2", "source": "x", "live_bytes": 5, "at_peak_bytes": 9, "growth_bytes": 1}],
    "stacks": [{"frames": ["f (a.py:2)", "torch"], "live_bytes": 5, "at_peak_bytes": 9}]})json";
  return join({files[0], files[1], files[2], files.back(), profile}, "\f");
}

std::string sample_record() {
  const std::string own = "GPU-95011350-9757-5fc9-f9ae-4061dc76c2ea";
  const Site site{.frames = {{"main.py", 3, "<module>"}}, .source = "import eager"};
  return status::encode({.command = "python main.py",
                         .cpus = "0-19",
                         .rank = 1,
                         .assigned_uuid = own,
                         .start = site,
                         .devices = {{.uuid = "GPU-d33df4c8-0d6d-9860-c5ee-ac4b71c5cdaf",
                                      .site = site,
                                      .open = true}},
                         .late_changes = {{.value = "1", .site = site, .relied_on = true}},
                         .pools = {{.uuid = own,
                                    .libraries = {{"torch", 1, 2}},
                                    .outside = {{"libnccl.so", 3}},
                                    .lines = {{"main.py:3", 1}}}}});
}

}  // namespace

const std::vector<ParserRules>& parser_rules() {
  const peers::Ticket ticket{
      .holder_process = 3, .bytes = 6_MiB, .offset = 512, .token = {7}, .run = 2};
  static const std::vector<ParserRules> all{
      {"ticket", try_ticket, {text_of(ticket), text_of(peers::Ticket{.bytes = 4096})}},
      {"legacy_handle", try_legacy_handle, {text_of(peers::encode(peers::Handle{ticket, 5_MiB}))}},
      {"page_note",
       try_page_note,
       {peers::encode(peers::Note{peers::Note::Kind::pages, 2, {}, {2_MiB, 16_MiB}}),
        peers::encode(peers::Note{peers::Note::Kind::open, 0, {ticket.token}}),
        peers::encode(peers::Note{peers::Note::Kind::review, 0, {ticket.token, {}}})}},
      {"request",
       try_request,
       {peers::encode(peers::PeerRequest{.can_page = true, .bytes = 1_GiB})}},
      {"answer", try_answer, {peers::encode(peers::Answer{.bytes = 2_MiB, .text = "asleep"})}},
      {"card",
       try_card,
       {text_of(peers::Card{.pid = 7, .command = peers::padded<256>("/bin/python a.py")})}},
      {"member", try_member, {sample_of_member()}},
      {"size", try_size, {"24GiB", "24 gb", "1e9", "0.5", "50%", "1.5 TiB", "512B"}},
      {"id_set", try_id_set, {"0-19,40-59", "3", " 1, 5-7 ", "16380-16383"}},
      {"visibility",
       try_visibility,
       {"0,1", "3,GPU-9501,-1", "1\n2,3\n0\nPCI_BUS_ID",
        devices_of(load_machine("dgx-a100-mig-mixed")).back().uuid(),
        devices_of(load_machine("dgx-1")).back().uuid()}},
      {"machine_file",
       try_machine_file,
       {source_file("machines/wsl2.json"), source_file("machines/workstation-mixed.json"),
        source_file("machines/dgx-a100-mig-mixed.json"),
        source_file("machines/frontier-mi250x.json")}},
      {"allocation_log",
       try_allocation_log,
       {"Thread,Time,Action,Pointer,Size,Stream\n1,0,allocate,0x10,256,0x0\n"
        "1,0,allocate,0x20,4096,0x7\n1,0,free,0x10,256,0x0\n1,0,allocate failure,(nil),9,0x0\n",
        "\xEF\xBB\xBFLog\r\n\r\n\"ACTION\";\"Size\";Pointer\r\nallocate;\"1.024,00\";0xA\r\n"
        "free;1 024;0xa\r\n"}},
      {"access_log", try_access_log, {source_file("tests/data/accesses-version-1.txt")}},
      {"config",
       try_config,
       {"# Ours\npool_limit = '24 GiB'  # each\ndevices = [0, 1]\n",
        "share = [\n \"torch\",\n]\nlog-dir = \"a#b\"\nlog-allocations = true",
        "pool-limit = 80%\nshare = [torch, jax]\nlog-dir = données\npool-size = 1.0"}},
      {"options_variable",
       try_options_variable,
       {"--pool-limit='24 GiB' --workers 2", "--config a.toml --log-allocations --guard=off"}},
      {"keys", try_keys, {"jj\x1b[6~kd\x1b[A", "G\x1bOH \x1b[1;5B"}},
      {"run_directory", try_run_directory, {sample_run()}},
      {"torchrun_line",
       try_torchrun_line,
       {"--nnodes=2 --node_rank 1 --nproc-per 4 --rdzv-endpoint [::1]:29400 -t0:3,1:1 -m a -- $b",
        "--standalone --devices 2-5 --local-ranks-filter 0,1 -- a.py ${local_rank}",
        "--nnodes 1:4 --rdzv_backend=c10d --hand-over --newer=1 a.py"}},
      {"error_file",
       try_error_file,
       {R"({"message": {"message": "E", "extraInfo": {"py_callstack": "a\nb"}}})"}},
      {"device_list", try_device_list, {"0,2-5", "7:1", "free", "free:2"}},
      {"task",
       try_task,
       {"SLURM_LOCALID=1\nSLURM_TASKS_PER_NODE=2(x3),1\nSLURM_CPU_BIND_LIST=0x0F,0xF0\n"
        "SLURM_TRES_PER_TASK=cpu=4,gres/gpu=2\nSLURM_NODELIST=a[1-3]",
        "FLUX_TASK_LOCAL_ID=1\nFLUX_JOB_SIZE=4\nFLUX_JOB_NNODES=2"}},
      {"status_record", try_status_record, {sample_record(), "moorage-process 1\n.pid 7\nend\n"}},
  };
  return all;
}

}  // namespace moorage
