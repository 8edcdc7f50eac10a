#include "job/machine/discover/kfd.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "scratch_folder.hpp"

namespace moorage {

/// A kfd tree on disk with two CPU nodes.
class KfdTree : public testing::Test {
 protected:
  KfdTree() {
    for (const int node : {0, 1}) write(node, "properties", "cpu_cores_count 96\nsimd_count 0\n");
  }

  void write(int node, const std::string& name, const std::string& text) {
    root.write(fmt::format("sys/class/kfd/kfd/topology/nodes/{}/{}", node, name), text);
  }

  void add_gpu(int node, int location, std::uint64_t unique_id, int cpu_node, bool allowed = true) {
    write(
        node, "properties",
        fmt::format("cpu_cores_count 0\nsimd_count 152\ngfx_target_version 90402\nlocation_id {}\n"
                    "domain 2\ndrm_render_minor {}\nlocal_mem_size 0\nunique_id {}\n",
                    location, 128 + node, unique_id));
    write(node, "mem_banks/0/properties", "heap_type 1\nsize_in_bytes 25769803776\n");
    write(node, "io_links/0/properties", "type 11\nnode_to 2\nweight 15\n");
    write(node, "io_links/1/properties", fmt::format("type 2\nnode_to {}\nweight 20\n", cpu_node));
    if (allowed) root.write(fmt::format("dev/dri/renderD{}", 128 + node), "");
  }

  [[nodiscard]] std::vector<Gpu> found() const { return find_amd_gpus(SystemFiles{root.path()}); }

  ScratchFolder root;
};

TEST_F(KfdTree, IndicesGoByAddressAndTheRuntimesOrderByNodeNumber) {
  add_gpu(2, 0x6300, 0xabcdef, 0);
  add_gpu(10, 0x0308, 0, 1);
  const std::vector<Gpu> gpus = found();
  ASSERT_EQ(gpus.size(), 2);
  EXPECT_EQ(gpus[0].pci->str(), "0002:03:01.0");
  EXPECT_EQ(gpus[0].cuda_index, CudaOrdinal{1});
  EXPECT_EQ(gpus[0].uuid, "GPU-XX");
  EXPECT_EQ(gpus[0].numa_node, 1);
  EXPECT_EQ(gpus[1].uuid, "GPU-0000000000abcdef");
  EXPECT_EQ(gpus[1].model, "AMD gfx942");
  EXPECT_EQ(gpus[1].memory_bytes, 25769803776);
}

TEST_F(KfdTree, PartitionsShareAUuidAndDifferInTheFunction) {
  for (int partition = 0; partition < 8; ++partition)
    add_gpu(2 + partition, 0x0500 + partition, 7, 0);
  const std::vector<Gpu> gpus = found();
  ASSERT_EQ(gpus.size(), 8);
  EXPECT_EQ(gpus[7].uuid, gpus[0].uuid);
  EXPECT_EQ(gpus[7].pci->str(), "0002:05:00.7");
}

TEST_F(KfdTree, ForbiddenGpusAreNotCounted) {
  add_gpu(2, 0x0500, 1, 0, /*allowed=*/false);
  write(3, "gpu_id", "");  // A denied node, whose properties cannot be read.
  add_gpu(4, 0x0700, 3, 0);
  const std::vector<Gpu> gpus = found();
  ASSERT_EQ(gpus.size(), 1);
  EXPECT_EQ(gpus[0].index, GpuIndex{0});
  EXPECT_EQ(gpus[0].pci->bus, 7);
}

}  // namespace moorage
