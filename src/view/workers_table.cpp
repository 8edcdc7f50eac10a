#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "view/workers.hpp"

namespace moorage::view {
namespace {

constexpr std::string_view bold = "1";
constexpr std::string_view dim = "2";
constexpr std::string_view red = "31";
constexpr std::string_view cyan = "36";
constexpr std::string_view yellow = "33";

struct Line {
  std::string text;  ///< Printable.
  std::string_view style;
};

/// At most five columns: "512M", "31.7G".
std::string brief(std::uint64_t bytes) {
  if (bytes < 1000) return std::to_string(bytes);
  auto value = static_cast<double>(bytes);
  const char* unit = "BKMGTPE";
  for (; value >= 999.5; ++unit) value /= 1024;
  return fmt::format("{:.{}f}{}", value, value < 99.95 ? 1 : 0, *unit);
}

/// The longest start of `text` that fits. A character of three bytes or more may be wide.
std::string_view start_of(std::string_view text, std::size_t columns) {
  std::size_t used = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    used += (byte & 0xc0) == 0x80 ? 0 : byte >= 0xe0 ? 2 : 1;
    if (used > columns) return text.substr(0, at);
  }
  return text;
}

std::string cut(std::string_view text, std::size_t columns) {
  if (start_of(text, columns) == text) return std::string{text};
  return std::string{start_of(text, excess(columns, 1))} + '~';
}

std::string row(const std::array<std::string, 10>& cells) {
  return fmt::format("{:>4} {:>7}  {:<5} {:<13} {:>7} {:>7} {:>7} {:>7} {:>8} {:>5}", cells[0],
                     cells[1], cut(cells[2], 5), cut(cells[3], 13), cells[4], cells[5], cells[6],
                     cells[7], cells[8], cells[9]);
}

class Table {
 public:
  explicit Table(std::size_t columns) : columns_{columns} {}

  void add(std::string text, std::string_view style = {}) {
    lines_.push_back({std::move(text), style});
  }

  /// Breaks at spaces where it can.
  void add_wrapped(std::string_view text, std::string_view indent, std::string_view style) {
    while (!text.empty()) {
      std::string_view part = start_of(text, std::max<std::size_t>(columns_, 20) - indent.size());
      const std::size_t space = part.rfind(' ');
      if (part != text && space != std::string_view::npos) part = part.substr(0, space + 1);
      add(std::string{indent}.append(trim(part)), style);
      text.remove_prefix(part.size());
    }
  }

  void add_worker(const LiveWorker& worker) {
    const status::Process& process = worker.process;
    std::array<std::string, 10> cells{process.rank ? std::to_string(*process.rank) : "",
                                      std::to_string(process.pid), printable(worker.gpu),
                                      printable(process.cpus)};
    if (const auto& pool = worker.pool) {
      cells[4] = brief(pool->live_bytes);
      cells[5] = brief(pool->peak_bytes);
      cells[6] = brief(pool->held_bytes);
      cells[7] = worker.guarded ? brief(pool->outside_bytes()) : "";
      cells[8] = brief(pool->host_bytes);
      cells[9] = std::to_string(pool->failures);
    }
    std::ranges::replace(cells, std::string{}, std::string{"-"});
    add(row(cells), worker.pool && worker.pool->failures > 0 ? red : "");
    if (!worker.pool) return;
    for (const status::LibraryBytes& library : worker.pool->libraries) {
      add(fmt::format("{:14}{:<19} {:>7} {:>7}", "", cut(printable(library.name), 19),
                      brief(library.live_bytes), brief(library.peak_bytes)),
          cyan);
    }
    for (const status::LibraryBytes& library : worker.pool->outside) {
      add(fmt::format("{:14}{:<43} {:>7}", "", cut(printable(library.name), 43),
                      brief(library.live_bytes)),
          dim);
    }
  }

  std::string text(const Screen& screen) && {
    if (lines_.size() > screen.rows) {
      const std::size_t kept = excess(screen.rows, 1);
      const std::size_t hidden = lines_.size() - kept;
      lines_.resize(kept);
      add(fmt::format("{} more lines; see them all with `moorage top | less`", hidden), dim);
    }
    std::string all;
    for (const Line& line : lines_) {
      const std::string fitted = cut(line.text, columns_);
      const bool styled = screen.colour && !line.style.empty();
      all += styled ? fmt::format("\x1b[{}m{}\x1b[0m\n", line.style, fitted) : fitted + '\n';
    }
    return all;
  }

 private:
  std::size_t columns_;
  std::vector<Line> lines_;
};

}  // namespace

std::string as_table(const Snapshot& snapshot, const Screen& screen) {
  Table table{screen.columns};
  if (snapshot.workers.empty()) {
    table.add_wrapped("None of your workers is using a GPU on this host.", "", "");
    return std::move(table).text(screen);
  }
  // First, so that a short terminal does not hide them.
  for (const status::Finding& finding : snapshot.findings) {
    table.add_wrapped(status::summary_of(finding, snapshot.names), "", yellow);
    table.add_wrapped("at " + status::line_text(finding.site), "  ", yellow);
  }
  if (!snapshot.findings.empty()) table.add("");
  table.add(
      row({"RANK", "PID", "GPU", "CPUS", "LIVE", "PEAK", "HELD", "OUTSIDE", "OVERFLOW", "OOM"}),
      bold);
  const status::Process* previous = nullptr;
  for (const LiveWorker& worker : snapshot.workers) {
    const status::Process& process = worker.process;
    if (previous == nullptr || previous->job != process.job) {
      table.add((process.simulated ? "(simulated) " : "") + printable(process.command), dim);
    }
    previous = &process;
    table.add_worker(worker);
  }
  return std::move(table).text(screen);
}

}  // namespace moorage::view
