#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "records/process.hpp"

// Workers publish into folders under one directory that is private to the user:
//
//   FOLDER/ID.process   the latest record, replaced whole by a rename
//   FOLDER/ID.alive     locked for as long as the process lives
//   FOLDER/*.whole      in a watched folder; see losses.hpp
//
// Readers take no lock, so they can never stall a worker. A cleaner of /tmp may remove any of this
// at any time, so whoever made a file or a folder makes it again.

namespace moorage::status {

/// Set by whoever reads a folder and prints its findings: `run` and `doctor`, in that order.
inline constexpr const char* kRunFolderVariable = "MOORAGE_RUN_STATUS";
inline constexpr const char* kDoctorFolderVariable = "MOORAGE_DOCTOR_STATUS";

/// $MOORAGE_STATE_DIR, or /tmp/moorage-UID. Throws `Error`.
[[nodiscard]] std::string state_directory_name();
/// That directory, made if need be. Throws `Error` unless it is a real directory that belongs to
/// this user and that nobody else can read or write.
[[nodiscard]] std::string state_directory();
/// The folder that the workers of a job with no supervisor share, made if need be. Throws `Error`.
[[nodiscard]] std::string job_folder(std::string_view job);
/// The folder of `state` for every pool's records, made and checked as above. Throws `Error`.
[[nodiscard]] std::string pools_folder(const std::string& state);
/// Any other folder of `state`, which is not swept. Its `name` begins with a slash.
[[nodiscard]] std::string private_folder(const std::string& state, const char* name);

/// Shows that this process lives, by a lock that the kernel drops when it exits or execs. Unlike a
/// process id, that means the same in every PID namespace and is never reused. The lock is held
/// through a mapping and not a descriptor: the program cannot close it, and no child inherits it.
class Presence {
 public:
  /// Throws `Error`.
  explicit Presence(const std::string& path);
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;
  ~Presence();

  /// False once something has removed the file.
  [[nodiscard]] bool is_intact() const;

 private:
  std::string path_;
  void* mapping_;
};

/// One process's entry in a folder.
class Publisher {
 public:
  /// Throws `Error` if the folder is not private to this user.
  explicit Publisher(const std::string& folder);
  /// Makes the entry again if it has been removed, and the folder too unless that is a watcher's.
  /// Throws `Error`.
  void publish(const Process& process);
  /// Whether readers find what was last published.
  [[nodiscard]] bool is_intact() const;
  /// Removes the entry.
  void withdraw() const;

 private:
  std::string stem_;
  std::optional<Presence> presence_;
};

/// A new folder for the processes that this one watches. It is removed with this object.
class WatchedFolder {
 public:
  /// `kind` begins its name. It is made in $TMPDIR or /dev/shm if the state directory cannot be
  /// used. Throws `Error`.
  explicit WatchedFolder(std::string_view kind);
  WatchedFolder(const WatchedFolder&) = delete;
  WatchedFolder& operator=(const WatchedFolder&) = delete;
  ~WatchedFolder();

  [[nodiscard]] const std::string& path() const { return path_; }
  /// Makes the folder and its marks again if they have been removed. Throws `Error`.
  void restore();
  /// As `read_processes`. It then removes the records of ended processes that are not among the
  /// `kept` newest, so that a job that starts programs without end stays cheap to judge.
  [[nodiscard]] std::vector<Process> read_and_prune(std::size_t kept) const;

 private:
  std::string path_;
  std::optional<Presence> presence_;
};

/// The records in a folder, in the order that they began. A living process was last seen now.
[[nodiscard]] std::vector<Process> read_processes(const std::string& folder);
/// The guards' records of all this user's living workers on this host.
[[nodiscard]] std::vector<Process> living_workers();

/// Removes the records of processes that ended more than `seconds` ago, unless somebody watches
/// their folder, and then the empty folders.
void sweep(const std::string& state, std::uint64_t seconds = 600);

}  // namespace moorage::status
