#include "job/plan/budget.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace moorage {
namespace {

using Bytes = std::optional<std::uint64_t>;

Bytes usable_host_memory(const Inventory& inventory, const Constraints& constraints) {
  if (!inventory.host_memory_bytes) return constraints.memory_limit_bytes;
  return std::min(*inventory.host_memory_bytes,
                  constraints.memory_limit_bytes.value_or(UINT64_MAX));
}

/// For all the node's pools together.
Bytes host_budget(const Inventory& inventory, const Constraints& constraints,
                  const Request& request) {
  const Bytes usable = usable_host_memory(inventory, constraints);
  if (!request.host_limit) return usable ? Bytes{*usable / 2} : std::nullopt;
  const std::string text = quote(request.host_limit->text());
  const Bytes budget = request.host_limit->of(usable);
  if (!budget) {
    throw RequestError{fmt::format(
        "--host-limit: {} is a share, but this machine's memory is unknown; give bytes", text)};
  }
  if (usable && *budget > *usable) {
    throw RequestError{fmt::format(
        "--host-limit: {} is more than {} {}; ask for less", text,
        usable == constraints.memory_limit_bytes ? "the cgroup's limit of" : "the machine's",
        format_bytes(*usable))};
  }
  return budget;
}

bool reaches_pageable_memory(const Device& device) {
  return device.gpu.addressing == Addressing::hmm || device.gpu.addressing == Addressing::ats;
}

Memory resolve_memory(Memory asked, const std::vector<Device>& devices) {
  const Device& device = *std::ranges::min_element(devices, {}, reaches_pageable_memory);
  const Addressing addressing = device.gpu.addressing;
  const bool pageable = reaches_pageable_memory(device);
  if (asked == Memory::automatic) return pageable ? Memory::system : Memory::overflow;
  if (asked == Memory::system && !pageable) {
    throw RequestError{fmt::format(
        "--memory system needs HMM or ATS, and {} GPU {} (HMM takes NVIDIA's open kernel driver, a "
        "Turing or newer GPU and Linux 6.1.24 or newer); use --memory auto",
        addressing == Addressing::none ? "neither is on for" : "the driver reports neither for",
        device.label())};
  }
  return asked;
}

/// How many of the job's devices draw on this one's memory: compute instances share their GPU
/// instance's.
unsigned memory_sharers(const Device& device, const Plan& plan) {
  if (!device.slice) return 1;
  std::set<std::string> uuids;
  for (const Worker& other : plan.workers) {
    if (other.device.gpu.index == device.gpu.index && other.device.slice->gi == device.slice->gi) {
      uuids.insert(other.device.uuid());
    }
  }
  return static_cast<unsigned>(uuids.size());
}

/// `part` is the worker's own part of its device's memory.
PoolPlan size_pool(const Request& request, Memory memory, const Device& device, Bytes part,
                   bool shared) {
  const auto in_bytes = [&](std::string_view option, const std::optional<Size>& size) -> Bytes {
    if (!size) return std::nullopt;
    if (const Bytes bytes = size->of(part)) return bytes;
    throw RequestError{fmt::format(
        "--{}: {} is a share, but GPU {} reports no memory size; give bytes such as 8GiB", option,
        quote(size->text()), device.label())};
  };
  PoolPlan pool{.memory = memory,
                .size_bytes = in_bytes("pool-size", request.pool_size),
                .limit_bytes = in_bytes("pool-limit", request.pool_limit),
                .headroom_bytes = in_bytes("headroom", request.headroom)};
  const auto refuse = [&](std::string_view option, const Size& size, std::string_view fault) {
    return RequestError{fmt::format("--{}: {} {}", option, quote(size.text()), fault)};
  };

  if (pool.limit_bytes == 0U) {
    throw refuse("pool-limit", *request.pool_limit, "allows nothing; leave it out for no limit");
  }
  if (pool.limit_bytes && *pool.limit_bytes < 2_MiB && !uses_host_memory(pool.memory)) {
    throw refuse("pool-limit", *request.pool_limit,
                 "is less than one page of 2 MiB; give a unit, as in 24GiB or 80%");
  }
  if (pool.limit_bytes && pool.size_bytes > pool.limit_bytes) {
    throw refuse("pool-size", *request.pool_size,
                 fmt::format("is more than --pool-limit {}; lower one or raise the other",
                             quote(request.pool_limit->text())));
  }
  if (!part) return pool;

  const std::string has = fmt::format("the {} that a worker has of GPU {}; ask for less",
                                      format_bytes(*part), device.label());
  if (pool.headroom_bytes >= *part) {
    throw refuse("headroom", *request.headroom, "leaves nothing of " + has);
  }
  if (pool.size_bytes > *part - pool.headroom_bytes.value_or(0)) {
    throw refuse("pool-size", *request.pool_size,
                 (pool.headroom_bytes ? "and the headroom are more than " : "is more than ") + has);
  }
  if (shared) {
    if (pool.limit_bytes > part)
      throw refuse("pool-limit", *request.pool_limit, "is more than " + has);
    if (!pool.limit_bytes) pool.limit_bytes = *part - pool.headroom_bytes.value_or(0);
  }
  return pool;
}

/// `whole` is the device's memory, however many workers share it.
std::uint64_t size_to_show(const Request& request, const PoolPlan& pool, const Device& device,
                           Bytes whole) {
  const auto refuse = [&](std::string_view fault) {
    return RequestError{fmt::format("--gpu-size: {} {}", quote(request.gpu_size->text()), fault)};
  };
  const Bytes bytes = request.gpu_size->of(whole);
  if (!bytes) {
    throw refuse(fmt::format(
        "is a share, but GPU {} reports no memory size; give bytes such as 8GiB", device.label()));
  }
  if (bytes < 2_MiB)
    throw refuse("is less than one page of 2 MiB; give a unit, as in 24GiB or 80%");
  if (pool.size_bytes > bytes) {
    throw refuse(fmt::format("is less than --pool-size {}; raise one or lower the other",
                             quote(request.pool_size->text())));
  }
  return *bytes;
}

}  // namespace

std::optional<std::string> shortfall_of(const PoolPlan& pool, const Device& device) {
  const Bytes card = device.memory_bytes();
  if (!pool.gpu_size_bytes || !pool.host_limit_bytes || !(card || pool.limit_bytes)) return {};
  const std::uint64_t on_gpu =
      std::min(pool.limit_bytes.value_or(UINT64_MAX), card.value_or(UINT64_MAX));
  if (*pool.gpu_size_bytes <= on_gpu + *pool.host_limit_bytes) return {};
  return fmt::format(
      "--gpu-size: {} is more than the pool may have, which is {} on GPU {} and {} on the host; "
      "lower it, or raise {}",
      format_bytes(*pool.gpu_size_bytes), format_bytes(on_gpu), device.label(),
      format_bytes(*pool.host_limit_bytes),
      device.gpu.shares_host_memory() ? "the limits" : "--host-limit");
}

PoolPlan budget_pool(const std::vector<Device>& devices, const Plan& plan, const Survey& survey,
                     const Request& request, unsigned node_workers) {
  // One set of figures serves all of a worker's pools, so it must suit the smallest device.
  const Device& device = *std::ranges::min_element(devices, {}, &Device::memory_bytes);
  const bool integrated = device.gpu.shares_host_memory();
  const unsigned sharers = request.workers_per_gpu * memory_sharers(device, plan);
  const Bytes whole =
      integrated ? usable_host_memory(survey.inventory, survey.constraints) : device.memory_bytes();
  const Bytes part = whole ? Bytes{*whole / sharers} : std::nullopt;
  PoolPlan pool =
      size_pool(request, resolve_memory(request.memory, devices), device, part, sharers > 1);
  if (request.gpu_size) pool.gpu_size_bytes = size_to_show(request, pool, device, whole);

  const Bytes host = host_budget(survey.inventory, survey.constraints, request);
  if (request.host_limit) pool.total_host_limit_bytes = host;
  if (!uses_host_memory(pool.memory)) return pool;
  if (host) pool.host_limit_bytes = *host / node_workers / devices.size();
  if (integrated) {
    // Device and host memory are the same pages: there is one cap, and nothing beyond it.
    if (pool.host_limit_bytes &&
        (request.host_limit || !(request.pool_limit || request.gpu_size))) {
      const std::uint64_t cap = std::max(*pool.host_limit_bytes, pool.size_bytes.value_or(0));
      pool.limit_bytes = std::min(cap, pool.limit_bytes.value_or(UINT64_MAX));
    }
    pool.host_limit_bytes = 0;
  }
  // Under the default limit it is only a warning, since few programs fill their GPU.
  if (const auto fault = shortfall_of(pool, device); fault && request.host_limit) {
    throw RequestError{*fault};
  }
  return pool;
}

}  // namespace moorage
