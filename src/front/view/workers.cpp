#include "front/view/workers.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/text.hpp"

namespace moorage::view {
namespace {

/// Names are cut to a fixed length and escaped for printing, so two libraries can come to have one.
void merge_namesakes(std::vector<status::LibraryBytes>& libraries) {
  std::vector<status::LibraryBytes> merged;
  for (status::LibraryBytes& library : libraries) {
    library.name = printable(library.name);
    const auto known = std::ranges::find(merged, library.name, &status::LibraryBytes::name);
    if (known == merged.end()) {
      merged.push_back(std::move(library));
    } else {
      known->live_bytes += library.live_bytes;
      known->peak_bytes = std::max({known->peak_bytes, library.peak_bytes, known->live_bytes});
    }
  }
  libraries = std::move(merged);
}

}  // namespace

Snapshot join_records(const std::vector<status::Process>& guards,
                      const std::vector<status::Process>& pools) {
  const auto has_record = [](const std::vector<status::Process>& records,
                             const status::Process& process) {
    return std::ranges::any_of(records, [&](const status::Process& other) {
      return other.pid == process.pid && other.pid_namespace == process.pid_namespace &&
             other.host == process.host;
    });
  };
  Snapshot snapshot{.findings = status::judge(guards)};
  for (status::Process process : pools) {
    const bool guarded = has_record(guards, process);
    for (status::PoolFigures& pool : std::exchange(process.pools, {})) {
      merge_namesakes(pool.libraries);
      merge_namesakes(pool.outside);
      merge_namesakes(pool.lines);
      // The driver gives only the digits; the plan knows whether they are a slice's.
      const bool own = pool.uuid.empty() || status::same_device(pool.uuid, process.assigned_uuid);
      snapshot.workers.push_back({.process = process,
                                  .uuid = own ? process.assigned_uuid : pool.uuid,
                                  .pool = std::move(pool),
                                  .guarded = guarded});
    }
  }
  for (const status::Process& process : guards) {
    if (has_record(pools, process)) continue;
    snapshot.workers.push_back(
        {.process = process, .uuid = process.assigned_uuid, .guarded = true});
  }
  std::ranges::stable_sort(snapshot.workers, {}, [](const LiveWorker& worker) {
    return std::tie(worker.process.job, worker.process.rank, worker.process.pid);
  });
  return snapshot;
}

void add_gpu(Snapshot& snapshot, LiveGpu gpu) {
  std::erase_if(gpu.processes, [&](const GpuProcess& process) {
    // A member's card could name anybody's process.
    const auto is_same = [&](const MemberPool& pool) {
      return pool.pid == process.pid && pool.user == process.user &&
             status::same_device(pool.uuid, gpu.uuid);
    };
    if (std::ranges::any_of(snapshot.members, is_same)) return true;
    return std::ranges::any_of(snapshot.workers, [&](const LiveWorker& worker) {
      return worker.process.pid_namespace == 0 && worker.process.pid == process.pid &&
             status::same_device(worker.uuid, gpu.uuid);
    });
  });
  snapshot.gpus.push_back(std::move(gpu));
}

}  // namespace moorage::view
