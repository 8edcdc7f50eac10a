#include "bindings/attach.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "discover/cuda_order.hpp"
#include "discover/survey.hpp"
#include "launch/installation.hpp"
#include "launch/job.hpp"
#include "plan/selection.hpp"

namespace moorage {
namespace {

/// The last attach narrowed what this process sees, so the next starts from what it saw before.
struct Attached {
  Survey before;
  Device device;
};
std::optional<Attached> attached;

/// The device that this process has been placed on, by `run`, `exec` or `attach`.
std::optional<Device> own_device(const std::vector<Device>& usable, const Environment& now) {
  const auto uuid = lookup(now, "MOORAGE_DEVICE_UUID");
  if (attached && attached->device.uuid() == uuid) return attached->device;
  const auto found = std::ranges::find(usable, uuid, &Device::uuid);
  return found == usable.end() ? std::nullopt : std::optional{*found};
}

Device named_device(const Survey& found, const std::string& name) {
  const std::vector<Device> named =
      select_devices(found.inventory, found.constraints.environment, {name}).devices;
  if (named.size() > 1) {
    throw RequestError{fmt::format("device {} is {} devices; name one, such as {}", quote(name),
                                   named.size(), quote(named.front().label()))};
  }
  return named.front();
}

/// The place that `run`, with a worker on each usable device, would give to `device`.
Task task_for(const Device& device, const std::vector<Device>& usable, unsigned per_gpu) {
  const auto place = static_cast<unsigned>(std::ranges::find(usable, device) - usable.begin());
  const auto size = static_cast<unsigned>(usable.size()) * per_gpu;
  return {.rank = place * per_gpu,
          .local_rank = place * per_gpu,
          .world_size = size,
          .local_size = size};
}

void check_cuda_can_follow(const Device& device, const Inventory& inventory) {
  const auto started = started_cuda_devices();
  if (!started) return;
  for (const StartedDevice& other : *started) {
    const bool in_use = &other == started->data() || other.has_context;
    if (!in_use || other.uuid == device.uuid().substr(4)) continue;
    std::string name = other.uuid;
    for (const Device& known : devices_of(inventory)) {
      if (known.uuid().substr(4) == other.uuid) name = known.label();
    }
    throw Error{fmt::format(
        "cannot attach to GPU {}: CUDA has already started in this process with GPU {}; call "
        "moorage.attach() before anything uses CUDA, or start the program with `moorage run`",
        device.label(), name)};
  }
}

/// Of a worker's variables, those that `options` has a say in.
EnvironmentChanges named_by(const OptionValues& options, const EnvironmentChanges& all) {
  static constexpr std::pair<const char*, const char*> effects[] = {
      {"share", "MOORAGE_SHARE"},
      {"guard", "MOORAGE_GUARD"},
      {"pool-size", "MOORAGE_POOL_SIZE"},
      {"pool-limit", "MOORAGE_POOL_LIMIT"},
      {"headroom", "MOORAGE_HEADROOM"},
      {"memory", "MOORAGE_MEMORY"},
      {"memory", "MOORAGE_HOST_LIMIT"},
      {"host-limit", "MOORAGE_HOST_LIMIT"},
      {"workers-per-gpu", "MOORAGE_WORKERS_PER_GPU"},
      {"workers-per-gpu", "MOORAGE_POOL_LIMIT"}};
  EnvironmentChanges changes;
  for (const auto& [option, variable] : effects) {
    if (options.contains(option)) changes[variable] = all.at(variable);
  }
  return changes;
}

/// Ranks would make libraries take a lone process for part of a distributed job.
EnvironmentChanges without_ranks(EnvironmentChanges changes, const Environment& now) {
  for (const char* name :
       {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) {
    changes.erase(name);
  }
  if (!now.contains("LOCAL_RANK")) changes.erase("LOCAL_RANK");
  return changes;
}

EnvironmentChanges difference(const Environment& from, const Environment& to) {
  EnvironmentChanges changes;
  for (const auto& [name, value] : from) {
    if (!to.contains(name)) changes[name] = std::nullopt;
  }
  for (const auto& [name, value] : to) {
    if (lookup(from, name) != value) changes[name] = value;
  }
  return changes;
}

}  // namespace

Attachment attach(const std::optional<std::string>& device, const OptionValues& options) {
  const Environment now = current_environment();
  Request request = parse_request(options, Scope::worker);
  const Survey found = attached ? attached->before : survey_gpus(Detail::full);
  const Environment& inherited = found.constraints.environment;
  const std::vector<Device> usable = select_devices(found.inventory, inherited, {}).devices;

  const std::optional<Device> own = own_device(usable, now);
  const std::optional<Device> wanted = device ? named_device(found, *device) : own;
  const bool stays = own && wanted == own;
  if (stays) {
    // Shares and the host limit depend on these two, so they are carried over.
    OptionValues carried = options;
    carried.try_emplace("workers-per-gpu", lookup(now, "MOORAGE_WORKERS_PER_GPU").value_or("1"));
    carried.try_emplace("memory", lookup(now, "MOORAGE_MEMORY").value_or("device"));
    request = parse_request(carried, Scope::worker);
  }

  const std::optional<Task> given = wanted ? std::nullopt : find_task(inherited);
  const Plan plan = plan_task(
      found, request,
      given.value_or(task_for(wanted.value_or(usable.front()), usable, request.workers_per_gpu)));
  const Worker& worker = plan.workers.front();
  if (!stays && worker.device.gpu.vendor == Vendor::nvidia)
    check_cuda_can_follow(worker.device, found.inventory);

  const EnvironmentChanges changes = stays   ? named_by(options, worker.env)
                                     : given ? worker.env
                                             : without_ranks(worker.env, now);
  const Environment after = with_installation(changed(now, changes));
  if (!stays || options.contains("bind") || options.contains("cpus")) {
    bind_this_process(place_worker(worker, plan.simulated, now));
  }
  attached = Attached{found, worker.device};
  return {to_json(found.inventory, {worker.device}), difference(now, after),
          stays ? std::vector<std::string>{} : notices_for(plan)};
}

}  // namespace moorage
