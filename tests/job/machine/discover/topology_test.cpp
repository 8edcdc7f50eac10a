#include "job/machine/discover/topology.hpp"

#include <gmock/gmock.h>

#include "base/bytes.hpp"
#include "job/machine/discover/survey.hpp"

namespace moorage {
namespace {

// Made up: two sockets, of which the job may use half; node 2 is a GPU's memory.
Inventory two_sockets() {
  Inventory inventory;
  for (const unsigned bus : {0x11U, 0x21U, 0x81U}) {
    inventory.gpus.push_back({.index = GpuIndex{static_cast<unsigned>(inventory.gpus.size())},
                              .pci = PciAddress{0, bus}});
  }
  const Topology topology{true, MOORAGE_SOURCE_DIR "/tests/job/machine/discover/two-sockets.xml"};
  topology.describe_processors(inventory);
  topology.describe_nics(inventory);
  return inventory;
}

}  // namespace

TEST(Topology, GivesCoresAndNodesOfTheWholeMachine) {
  const Inventory inventory = two_sockets();
  EXPECT_EQ(inventory.cpus.str(), "0-7");
  EXPECT_EQ(inventory.cores.at(3).str(), "3,7");
  EXPECT_EQ(inventory.numa_nodes.at(1).cpus.str(), "2-3,6-7");
  EXPECT_EQ(inventory.numa_nodes.at(2).cpus.str(), "");
  EXPECT_EQ(inventory.host_memory_bytes, 2_GiB);
}

TEST(Topology, TheNearestNicSharesTheLowestBridge) {
  const Inventory inventory = two_sockets();
  for (std::size_t index = 0; index < 3; ++index) {
    EXPECT_THAT(nearest_nics(inventory, inventory.gpus[index]),
                testing::ElementsAre("mlx5_" + std::to_string(index)));
  }
  EXPECT_EQ(inventory.nics.at(2).numa_node, 1);
}

TEST(Topology, SysfsAndTheDriverFillEachOthersGaps) {
  const Inventory inventory = two_sockets();
  const SystemFiles files{
      SystemFiles::Contents{{"/sys/bus/pci/devices/000f:01:00.0/numa_node", "1\n"},
                            {"/sys/bus/pci/devices/0000:01:00.0/numa_node", "-1\n"}}};
  Gpu empty_mask{.pci = PciAddress::parse("0000000F:01:00.0"), .cpus = IdSet{}};
  locate(empty_mask, inventory, files);
  EXPECT_EQ(empty_mask.cpus->str(), "2-3,6-7");

  Gpu no_node{.pci = PciAddress{0, 1}, .cpus = IdSet{2, 3}};
  locate(no_node, inventory, files);
  EXPECT_EQ(no_node.numa_node, 1);
}

}  // namespace moorage
