#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "base/bytes.hpp"
#include "job/plan/planning.hpp"
#include "job/plan/selection.hpp"

namespace moorage {
namespace {

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_{seed} {}
  unsigned from(unsigned least, unsigned most) {
    return least + static_cast<unsigned>(engine_() % (most - least + 1));
  }
  bool one_in(unsigned count) { return from(1, count) == 1; }
  const char* among(std::initializer_list<const char*> choices) {
    return choices.begin()[from(0, static_cast<unsigned>(choices.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

void add_random_processors(Inventory& inventory, Dice& dice) {
  const unsigned nodes = dice.from(1, 4);
  const unsigned cores = dice.from(1, 8);
  const bool smt = dice.one_in(2);
  for (unsigned id = 0; id < nodes; ++id) {
    NumaNode node{id};
    for (unsigned cpu = id * cores; cpu < (id + 1) * cores; ++cpu) {
      inventory.cores.push_back(smt ? IdSet{cpu, cpu + nodes * cores} : IdSet{cpu});
      node.cpus = node.cpus | inventory.cores.back();
    }
    inventory.cpus = inventory.cpus | node.cpus;
    inventory.numa_nodes.push_back(node);
  }
  if (dice.one_in(3)) inventory.numa_nodes.push_back({nodes});
}

Survey random_machine(Dice& dice) {
  Inventory inventory;
  add_random_processors(inventory, dice);
  const bool amd = dice.one_in(4);
  const unsigned count = dice.from(1, 8);
  const unsigned shift = dice.from(0, count);
  for (unsigned index = 0; index < count; ++index) {
    Gpu gpu{.index = GpuIndex{index},
            .cuda_index = CudaOrdinal{(index + shift) % count},
            .vendor = amd ? Vendor::amd : Vendor::nvidia,
            .uuid = fmt::format("GPU-{:04x}", amd ? index / 2 : index),
            .pci = PciAddress{dice.from(0, 3), index},
            .memory_bytes = dice.from(1, 80) * 1_GiB};
    if (!dice.one_in(5)) {
      const NumaNode& node = inventory.numa_nodes[dice.from(0, 99) % inventory.numa_nodes.size()];
      gpu.numa_node = node.id;
      gpu.cpus = node.cpus;
    }
    gpu.mig_enabled = !amd && dice.one_in(8);
    for (unsigned slice = gpu.mig_enabled ? dice.from(0, 3) : 0; slice > 0; --slice) {
      gpu.mig.push_back({fmt::format("MIG-{}{}", index, slice), slice, 0, "", 1_GiB});
    }
    inventory.gpus.push_back(gpu);
  }
  Survey survey{inventory, whole_machine(inventory)};
  if (dice.one_in(2)) {
    survey.constraints.cpus = {0};
    for (const unsigned cpu : inventory.cpus) {
      if (dice.one_in(2)) survey.constraints.cpus.insert(cpu);
    }
    survey.constraints.memory_nodes = {0, dice.from(0, 3)};
  }
  if (dice.one_in(3)) {
    survey.constraints.environment[amd ? dice.among({"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"})
                                       : "CUDA_VISIBLE_DEVICES"] =
        dice.among({"0", "1,0", "2,0,1", "3,1,9,0", "0,1,2,3"});
  }
  return survey;
}

OptionValues random_options(Dice& dice) {
  OptionValues options{{"bind", dice.among({"node", "cores", "none"})},
                       {"visible", dice.among({"own", "all", "rotated"})},
                       {"pool-size", dice.among({"0.3", "100%"})}};
  for (const char* name :
       {"workers", "workers-per-gpu", "tp", "pp", "base-gpu-id", "gpu-id-step"}) {
    if (dice.one_in(5)) options[name] = dice.among({"1", "2", "3"});
  }
  if (dice.one_in(5)) options["devices"] = dice.among({"0", "1,0", "0,0", "1-3", "GPU-0001,1"});
  if (dice.one_in(3)) options["gpus-per-worker"] = dice.among({"1", "2", "2", "3", "all"});
  return options;
}

void check_devices(const Plan& plan, const Survey& survey, const Request& request) {
  const Environment& inherited = survey.constraints.environment;
  const std::vector<Device> usable = usable_devices(survey.inventory, inherited).devices;
  for (const Worker& worker : plan.workers) {
    if (request.gpus_per_worker != kEveryGpu) {
      EXPECT_EQ(worker.devices.size(), request.gpus_per_worker.value_or(1));
    }
    EXPECT_EQ(worker.devices.front(), worker.device);

    // What the worker's own runtime will make of its environment.
    const Environment own = changed(inherited, worker.env);
    const bool amd = worker.device.gpu.vendor == Vendor::amd;
    const Visibility seen = (amd ? hip_visibility : cuda_visibility)(survey.inventory, own);
    EXPECT_TRUE(seen.warnings.empty());
    const auto named =
        split_list(lookup(own, "MOORAGE_DEVICE_UUIDS").value_or(own.at("MOORAGE_DEVICE_UUID")));
    ASSERT_EQ(named.size(), worker.devices.size());

    for (std::size_t at = 0; at < worker.devices.size(); ++at) {
      const Device& device = worker.devices[at];
      EXPECT_EQ(std::ranges::count(usable, device), 1);
      std::uint64_t sharers = 0;
      for (const Worker& other : plan.workers) {
        sharers += static_cast<std::uint64_t>(std::ranges::count(other.devices, device));
      }
      EXPECT_LE(sharers, request.workers_per_gpu);
      EXPECT_LE(worker.pool.size_bytes.value_or(0) * sharers, device.memory_bytes());
      EXPECT_EQ(seen.devices.at(std::stoul(own.at("LOCAL_RANK")) + at).label(), device.label());
      EXPECT_EQ(named[at], device.uuid());
    }
  }
}

void check_cpus(const Plan& plan, const Survey& survey, const Request& request) {
  for (const Worker& worker : plan.workers) {
    EXPECT_FALSE(worker.cpus.empty());
    EXPECT_EQ((worker.cpus - survey.constraints.cpus).str(), "");
    EXPECT_EQ((worker.memory_nodes - survey.constraints.memory_nodes).str(), "");
    IdSet near;
    for (const Device& device : worker.devices) {
      const IdSet beside = device.gpu.cpus.value_or(IdSet{}) & survey.constraints.cpus;
      near = near | (beside.empty() ? survey.constraints.cpus : beside);
    }
    EXPECT_TRUE(request.bind == Bind::none || (worker.cpus - near).empty());
    EXPECT_TRUE(request.bind != Bind::node || worker.cpus == near);
  }
  if (request.bind != Bind::cores) return;
  for (const IdSet& core : survey.inventory.cores) {
    int owners = 0;
    for (const Worker& worker : plan.workers) {
      if ((worker.cpus & core).empty()) continue;
      ++owners;
      EXPECT_EQ((worker.cpus & core).str(), (core & survey.constraints.cpus).str());
    }
    EXPECT_LE(owners, 1);
  }
}

/// Tasks that plan alone, as under srun, must agree with the plan for the whole node.
void check_tasks(const Plan& plan, const Survey& survey, const Request& request) {
  const auto size = static_cast<unsigned>(plan.workers.size());
  const Worker& worker = plan.workers[size / 2];
  const Worker alone =
      plan_task(survey, request, {worker.rank, worker.local_rank, size, size}).workers.at(0);
  EXPECT_EQ(labels(alone.devices), labels(worker.devices));
  EXPECT_EQ(alone.cpus.str(), worker.cpus.str());
  EXPECT_EQ(alone.pool.size_bytes, worker.pool.size_bytes);
}

}  // namespace

TEST(Plans, HoldTheirRulesOnRandomMachines) {
  int accepted = 0;
  int with_several_gpus = 0;
  for (unsigned seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Dice dice{seed};
    const Survey survey = random_machine(dice);
    const Request request = parse_request(random_options(dice));
    Plan plan;
    try {
      plan = plan_workers(survey, request);
    } catch (const RequestError&) {
      continue;
    }
    ++accepted;
    if (plan.workers.size() > 1 && plan.workers[0].devices.size() > 1) ++with_several_gpus;
    check_devices(plan, survey, request);
    check_cpus(plan, survey, request);
    check_tasks(plan, survey, request);
  }
  EXPECT_GT(accepted, 800);
  EXPECT_GT(with_several_gpus, 50);
}

}  // namespace moorage
