#include "job/plan/seating.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.hpp"
#include "job/plan/selection.hpp"

namespace moorage {
namespace {

bool is_slice(const Device& device) { return device.slice.has_value(); }

/// The places in the device list, from the first to one past the last, of the workers at `seat`.
std::pair<std::size_t, std::size_t> places_of(unsigned seat, const Request& request,
                                              std::size_t devices) {
  const std::size_t each = gpus_each(request, devices);
  const std::size_t first = request.base_gpu_id + each * seat * request.gpu_id_step;
  return {first, first + each};
}

std::string remedy_for_overlap(const Request& request, bool beyond_list, unsigned local,
                               const Shape& shape) {
  if (beyond_list) {
    return fmt::format("use at most {} workers on this node, not {}{}", local, shape.local_size,
                       request.gpus_per_worker > 1U ? ", or lower --gpus-per-worker" : "");
  }
  return request.gpu_id_step == 0 ? "raise --gpu-id-step from 0" : "name it once in --devices";
}

}  // namespace

std::optional<std::uint64_t> layout_size(const Request& request) {
  if (!request.tp && !request.pp && !request.dp) return std::nullopt;
  return std::uint64_t{request.tp.value_or(1)} * request.pp.value_or(1) * request.dp.value_or(1);
}

std::string describe_layout(const Request& request) {
  return fmt::format("--tp {} --pp {} --dp {} makes {} ranks", request.tp.value_or(1),
                     request.pp.value_or(1), request.dp.value_or(1), *layout_size(request));
}

unsigned gpus_each(const Request& request, std::size_t devices) {
  if (request.gpus_per_worker != kEveryGpu) return request.gpus_per_worker.value_or(1);
  return static_cast<unsigned>(devices - std::min<std::size_t>(request.base_gpu_id, devices - 1));
}

unsigned room_for_workers(const Request& request, std::size_t devices) {
  const std::size_t each = gpus_each(request, devices);
  const std::size_t after_first = devices - std::min(request.base_gpu_id + each, devices);
  const std::size_t stride = each * std::max(1U, request.gpu_id_step);
  return static_cast<unsigned>(1 + after_first / stride) * request.workers_per_gpu;
}

Shape shape_job(const Request& request, std::size_t devices) {
  const unsigned nodes = request.nnodes.value_or(1);
  if (request.node_rank >= nodes) {
    throw RequestError{fmt::format("--node-rank {} is not below --nnodes {}; nodes count from 0",
                                   request.node_rank, nodes)};
  }
  std::uint64_t local = request.workers.value_or(room_for_workers(request, devices));
  if (const auto ranks = layout_size(request)) {
    if (*ranks % nodes != 0) {
      throw RequestError{fmt::format("{}, which --nnodes {} cannot share equally; change either",
                                     describe_layout(request), nodes)};
    }
    local = *ranks / nodes;
    if (request.workers && *request.workers != local) {
      throw RequestError{fmt::format("{}, {} on each node, not --workers {}; leave --workers out",
                                     describe_layout(request), local, *request.workers)};
    }
  }
  if (local > kMostWorkersPerNode) {
    throw RequestError{fmt::format("{} workers on one node are too many; ask for at most {}", local,
                                   kMostWorkersPerNode)};
  }
  const auto size = static_cast<unsigned>(local);
  return {size, size * nodes, size * request.node_rank};
}

Worker worker_on(std::vector<Device> devices, unsigned rank, unsigned local_rank) {
  for (const Device& device : devices) {
    if (is_slice(device) && devices.size() > 1) {
      throw RequestError{fmt::format(
          "rank {} would own GPUs {}, but a process on a MIG slice such as {} can use no other "
          "device; name whole GPUs in --devices, or give each worker one",
          rank, labels(devices), device.label())};
    }
    if (std::ranges::count(devices, device) > 1) {
      throw RequestError{fmt::format("rank {} would get GPU {} twice; name it once in --devices",
                                     rank, device.label())};
    }
  }
  Worker worker{.rank = rank, .local_rank = local_rank, .device = devices.front()};
  worker.devices = std::move(devices);
  return worker;
}

std::vector<Worker> seat_workers(const std::vector<Device>& devices, const Request& request,
                                 const Shape& shape) {
  if (const unsigned each = gpus_each(request, devices.size()); each > devices.size()) {
    throw RequestError{
        fmt::format("--gpus-per-worker {} is more than the {} that this job may use ({}); lower it",
                    each, devices.size(), labels(devices))};
  }
  std::vector<Worker> workers;
  for (unsigned local = 0; local < shape.local_size; ++local) {
    const unsigned rank = shape.first_rank + local;
    const unsigned seat = local / request.workers_per_gpu;
    const auto [first, end] = places_of(seat, request, devices.size());
    // Plainly too many workers read best as the overlap that they would cause.
    if (end > devices.size() && (request.base_gpu_id != 0 || request.gpu_id_step != 1)) {
      throw RequestError{fmt::format(
          "--base-gpu-id {} with --gpu-id-step {} puts rank {} at place {} in a list of {} "
          "devices, which count from 0; lower them or use fewer workers",
          request.base_gpu_id, request.gpu_id_step, rank, end - 1, devices.size())};
    }
    std::vector<Device> own;
    for (std::size_t place = first; place < end; ++place) {
      const Device& device = own.emplace_back(devices[place % devices.size()]);
      const auto holder = std::ranges::find_if(
          workers, [&](const Worker& other) { return std::ranges::count(other.devices, device); });
      if (holder == workers.end() || holder->local_rank / request.workers_per_gpu == seat) continue;
      throw RequestError{
          fmt::format("rank {} and rank {} would both get GPU {}; {}, or share on purpose with "
                      "--workers-per-gpu",
                      holder->rank, rank, device.label(),
                      remedy_for_overlap(request, place >= devices.size(), local, shape))};
    }
    workers.push_back(worker_on(std::move(own), rank, local));
  }
  return workers;
}

std::vector<Device> devices_in_use(const Plan& plan) {
  std::vector<Device> in_use;
  const Worker* previous = nullptr;
  for (const Worker& worker : plan.workers) {
    // Workers that share devices are neighbours, and share all of them.
    if (previous == nullptr || previous->device != worker.device) {
      in_use.insert(in_use.end(), worker.devices.begin(), worker.devices.end());
    }
    previous = &worker;
  }
  return in_use;
}

std::vector<Device> left_over(std::vector<Device> devices, const Plan& plan) {
  const std::vector<Device> in_use = devices_in_use(plan);
  std::erase_if(devices, [&](const Device& one) { return std::ranges::count(in_use, one) > 0; });
  return devices;
}

void show_devices(Plan& plan, const Survey& survey, const Request& request) {
  const bool collective = request.tp > 1U || request.pp > 1U;
  Visible visible = request.visible.value_or(collective ? Visible::all : Visible::own);
  const std::vector<Device> in_use = devices_in_use(plan);
  if (visible != Visible::own && std::ranges::any_of(in_use, is_slice) && in_use.size() > 1) {
    plan.warnings.emplace_back(
        "MIG slices cannot reach other devices, so each worker sees only its own");
    visible = Visible::own;
  }

  for (Worker& worker : plan.workers) {
    const auto own = std::ranges::find(in_use, worker.device) - in_use.begin();
    std::vector<Device> seen = visible == Visible::own ? worker.devices : in_use;
    if (visible == Visible::rotated) std::ranges::rotate(seen, seen.begin() + own);
    worker.ordinal = CudaOrdinal{visible == Visible::all ? static_cast<unsigned>(own) : 0};
    for (auto& [name, value] : showing(seen, survey)) worker.env[name] = std::move(value);
  }
}

}  // namespace moorage
