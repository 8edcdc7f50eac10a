#include "base/cgroup.hpp"

#include <gtest/gtest.h>

namespace moorage {
namespace {

CgroupLimits limits_in(SystemFiles::Contents contents) {
  return read_cgroup_limits(SystemFiles{std::move(contents)});
}

}  // namespace

TEST(Cgroup, TheTightestAncestorCounts) {
  const CgroupLimits limits =
      limits_in({{"/proc/self/cgroup", "0::/slurm/job:7/step\n"},
                 {"/sys/fs/cgroup/slurm/memory.max", "9000\n"},
                 {"/sys/fs/cgroup/slurm/job:7/memory.max", "4000\n"},
                 {"/sys/fs/cgroup/slurm/job:7/cpu.max", "250000 100000\n"},
                 {"/sys/fs/cgroup/slurm/job:7/step/memory.max", "max\n"},
                 {"/sys/fs/cgroup/slurm/job:7/step/cpu.max", "max 100000\n"}});
  EXPECT_EQ(limits.memory_limit_bytes, 4000);
  EXPECT_EQ(limits.cpu_quota, 2.5);
  ASSERT_EQ(limits.memory_limits.size(), 2);
  EXPECT_EQ(limits.memory_limits.front().file, "/sys/fs/cgroup/slurm/memory.max");
  EXPECT_EQ(limits.memory_limits.front().bytes, 9000);
}

TEST(Cgroup, AContainerOnVersionOneMountsItsOwnAsTheRoot) {
  const CgroupLimits limits =
      limits_in({{"/proc/self/cgroup", "4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab\n"},
                 {"/sys/fs/cgroup/memory/memory.limit_in_bytes", "4000"},
                 {"/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                 {"/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(limits.memory_limit_bytes, 4000);
  EXPECT_EQ(limits.cpu_quota, 0.5);
}

TEST(Cgroup, NoLimitIsNotALimit) {
  const CgroupLimits limits =
      limits_in({{"/proc/self/cgroup", "4:memory:/\n1:cpu:/\n"},
                 {"/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"},
                 {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1"},
                 {"/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}});
  EXPECT_FALSE(limits.memory_limit_bytes);
  EXPECT_FALSE(limits.cpu_quota);
}

}  // namespace moorage
