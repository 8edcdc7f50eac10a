#include "view/workers.hpp"

#include <algorithm>
#include <tuple>

namespace moorage::view {

Snapshot join_records(const std::vector<status::Process>& guards,
                      const std::vector<status::Process>& pools) {
  const auto has_record = [](const std::vector<status::Process>& records,
                             const status::Process& process) {
    return std::ranges::any_of(records, [&](const status::Process& other) {
      return other.pid == process.pid && other.host == process.host;
    });
  };
  Snapshot snapshot{.findings = status::judge(guards)};
  for (const status::Process& process : pools) {
    for (const status::PoolFigures& pool : process.pools) {
      // The driver gives only the digits; the plan knows whether they are a slice's.
      const bool own = pool.uuid.empty() || status::same_device(pool.uuid, process.assigned_uuid);
      snapshot.workers.push_back({.process = process,
                                  .uuid = own ? process.assigned_uuid : pool.uuid,
                                  .pool = pool,
                                  .guarded = has_record(guards, process)});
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

}  // namespace moorage::view
