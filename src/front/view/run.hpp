#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "records/pool_figures.hpp"
#include "records/profile.hpp"

// What a run directory says. Times are seconds since the run started.

namespace moorage::view {

struct Sample {
  double time = 0;
  status::PoolFigures pool;
};

struct Shortage {
  double time = 0;
  std::string message;  ///< Empty if only the count of failures shows it.
};

/// One pool over time, in bounded memory however long the run was.
class Series {
 public:
  static constexpr std::size_t kMostSamples = 1200;
  static constexpr std::size_t kMostShortages = 10;
  static constexpr std::size_t most_libraries = 64;

  /// In order of time; one that is earlier than the last counts as simultaneous with it.
  void add(Sample sample, const std::optional<std::string>& shortage = {});
  /// The peak as it stood when the process ended, which was soon after its last sample.
  void add_last_peak(std::uint64_t bytes);

  /// Each holds until the next. Of every stretch that was thinned, the highest and last remain.
  [[nodiscard]] const std::vector<Sample>& samples() const { return samples_; }
  /// The latest ones.
  [[nodiscard]] const std::deque<Shortage>& shortages() const { return shortages_; }
  [[nodiscard]] std::uint64_t failures() const { return failures_; }
  [[nodiscard]] std::uint64_t peak_bytes() const { return peak_bytes_; }
  [[nodiscard]] double peak_time() const { return peak_time_; }
  /// The most that each was sampled at.
  [[nodiscard]] const std::map<std::string, std::uint64_t>& libraries() const { return libraries_; }
  [[nodiscard]] const std::map<std::string, std::uint64_t>& outside() const { return outside_; }
  [[nodiscard]] std::uint64_t most_held_bytes() const { return most_held_bytes_; }
  [[nodiscard]] std::uint64_t most_host_bytes() const { return most_host_bytes_; }
  [[nodiscard]] const status::Paging& paging() const { return paging_; }
  [[nodiscard]] double seconds_asleep() const { return seconds_asleep_; }

 private:
  void raise_peak(double time, std::uint64_t bytes);
  void thin();

  std::vector<Sample> samples_;
  std::deque<Shortage> shortages_;
  std::map<std::string, std::uint64_t> libraries_;
  std::map<std::string, std::uint64_t> outside_;
  std::uint64_t failures_ = 0;
  std::uint64_t peak_bytes_ = 0;
  double peak_time_ = 0;
  std::uint64_t most_held_bytes_ = 0;
  std::uint64_t most_host_bytes_ = 0;
  status::Paging paging_;
  double seconds_asleep_ = 0;
};

/// One process that used a pool.
struct Timeline {
  std::optional<std::uint64_t> rank;
  std::uint64_t pid = 0;
  std::uint64_t restarts = 0;
  std::string command;
  bool exited = false;                    ///< False if it was killed, or is still running.
  std::map<std::uint64_t, Series> pools;  ///< By CUDA ordinal.
  std::map<std::uint64_t, status::Profile> profiles;  ///< Likewise; only with --lines.
};

struct PlacedWorker {
  std::uint64_t rank = 0;
  std::string gpu;  ///< As `moorage devices` labels it.
  std::string model;
  std::string uuid;
  std::optional<std::uint64_t> memory_bytes;
  std::string cpus;
  std::string memory_nodes;
  std::string memory_mode;
  std::optional<std::uint64_t> limit_bytes;
};

struct WorkerExit {
  std::uint64_t rank = 0;
  std::uint64_t restarts = 0;
  std::uint64_t status = 0;  ///< As a shell gives it.
  bool stopped = false;      ///< The launcher had told it to stop.

  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> key() const { return {rank, restarts}; }
};

struct Message {
  double time = 0;
  std::string text;
};

struct Run {
  std::string host;
  std::vector<std::string> command;
  double started = 0;  ///< Since 1970.
  double duration = 0;
  std::optional<std::uint64_t> status;  ///< None if the launcher was killed, or is still running.
  std::string cause;
  bool supervised = true;          ///< False if the process placed itself, with `attach`.
  std::vector<WorkerExit> exits;   ///< By key.
  std::uint64_t last_attempt = 0;  ///< The restarts before it.

  std::string machine;
  bool simulated = false;
  bool guarded = true;
  std::vector<PlacedWorker> workers;

  std::vector<Message> findings;
  std::vector<Message> notices;
  std::vector<Timeline> timelines;  ///< By rank, then by age.
  std::vector<std::string> damage;  ///< What could not be read.
};

}  // namespace moorage::view
