#include "job/machine/visibility.hpp"

#include <gmock/gmock.h>

#include "base/text.hpp"
#include "job/machine/machine_file.hpp"

namespace moorage {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Table = std::vector<std::pair<std::string, std::string>>;

std::string labels(const Visibility& seen) {
  std::vector<std::string> list;
  list.reserve(seen.devices.size());
  for (const Device& device : seen.devices) list.push_back(device.label());
  return seen.invalid ? "invalid" : join(list, " ");
}

Visibility under_cuda(const Inventory& machine, const std::string& value) {
  return cuda_visibility(machine, {{"CUDA_VISIBLE_DEVICES", value}});
}

void expect_cuda(const Inventory& machine, const Table& table) {
  for (const auto& [value, seen] : table)
    EXPECT_EQ(labels(under_cuda(machine, value)), seen) << value;
}

void expect_hip(const std::string& variable, const Table& table) {
  const Inventory machine = load_machine("frontier-mi250x");
  for (const auto& [value, seen] : table) {
    EXPECT_EQ(labels(hip_visibility(machine, {{variable, value}})), seen) << value;
  }
}

}  // namespace

// As measured on driver 580; tests/gpu/test_placement.py asks the real driver the same.
TEST(CudaVisibility, AgreesWithTheDriverOnOneGpu) {
  Inventory machine = load_machine("dgx-1");
  machine.gpus.resize(1);
  const std::string uuid = "GPU-95011350-9757-5fc9-f9ae-4061dc76c2ea";
  for (const std::string& value : std::vector<std::string>{
           "0", " 0", "0 ", "+0", "00", "0x", "0,", "0,1", "0,x", "0,,0", uuid,
           "GPU-95011350-9757-5FC9-F9AE-4061DC76C2EA", "GPU-9501", uuid + ",0", "0," + uuid}) {
    expect_cuda(machine, {{value, "0"}});
  }
  for (const std::string& value : std::vector<std::string>{
           "", "-1", "1,0", ",0", "all", "none", "\"0\"", "GPU-", lower(uuid), uuid.substr(4)}) {
    expect_cuda(machine, {{value, ""}});
  }
  expect_cuda(machine, {{"0,0", "invalid"}, {uuid + "," + uuid, "invalid"}});
}

TEST(CudaVisibility, ReordersAndEndsAtTheFirstBadEntry) {
  expect_cuda(load_machine("dgx-1"), {{"2,1", "2 1"},
                                      {"0,2,-1,1", "0 2"},
                                      {"1,8,2", "1"},
                                      {"3x,-0", "3 0"},
                                      {"0,1,0", "invalid"},
                                      {"GPU-9501,GPU-95011", "invalid"},
                                      {"NoDevFiles", ""},
                                      {"GPU-9340,GPU-4e8d", "7 6"},
                                      {"GPU-9340, GPU-4e8d", "7"},
                                      {"GPU-4e8d,GPU-9", "6"},
                                      {"GPU-9340,2", "7"},
                                      {"2,GPU-9340", "2"},
                                      {"1,99999999999999999999", "1"}});
}

TEST(CudaVisibility, SaysWhatTheDriverDropsInSilence) {
  const Inventory machine = load_machine("dgx-1");
  EXPECT_THAT(under_cuda(machine, "0,9,1").warnings,
              ElementsAre(HasSubstr("'9' is not among the 8 GPUs")));
  EXPECT_THAT(under_cuda(machine, "GPU-9").warnings, ElementsAre(HasSubstr("several")));
  EXPECT_THAT(under_cuda(machine, "2,GPU-9340").warnings, ElementsAre(HasSubstr("mixes")));
  EXPECT_THAT(under_cuda(machine, "0,1,0").warnings, ElementsAre(HasSubstr("GPU 0 twice")));
  EXPECT_THAT(under_cuda(machine, "0,1,").warnings, ElementsAre());
}

TEST(CudaVisibility, TakesBothFormsOfSliceAndExpandsAParent) {
  expect_cuda(load_machine("dgx-a100-mig-mixed"),
              {{"MIG-403481db-4301-4970-1049-78b1aff71f15", "7:1"},
               {"MIG-GPU-0183380f-f26d-f3fe-e541-e3d3a10e65b7/5/0", "7:1"},
               {"MIG-GPU-0183380f-f26d-f3fe-e541-e3d3a10e65b7/6/0", ""},
               {"GPU-0baf,MIG-4034", "0 7:1"},
               {"7,1", "7:0 7:1 7:2 7:3 1"}});
}

TEST(CudaVisibility, CountsFastestFirstUnlessToldOtherwise) {
  const Inventory machine = load_machine("workstation-mixed");
  EXPECT_EQ(labels(cuda_visibility(machine, {})), "1 0");
  EXPECT_EQ(labels(cuda_visibility(machine, {{"CUDA_DEVICE_ORDER", "PCI_BUS_ID"}})), "0 1");
}

TEST(HipVisibility, RocrTrimsReadsCNumbersAndStopsAtARepeat) {
  expect_hip("ROCR_VISIBLE_DEVICES", {{"", ""},
                                      {"1, 2", "1 2"},
                                      {"0x1,03", "1 3"},
                                      {"010", ""},
                                      {"1,1,2", "1"},
                                      {"1,9,2", "1"},
                                      {"gpu-4C12,3", "0 3"},
                                      {"GPU-XX", ""},
                                      {"0,,1", "0"},
                                      {"2x", ""}});
}

TEST(HipVisibility, HipIsStrictAndSkipsARepeat) {
  for (const char* variable : {"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}) {
    expect_hip(variable, {{"", ""},
                          {"1, 2", "1"},
                          {"01", ""},
                          {"+1", ""},
                          {"1,1,2", "1 2"},
                          {"GPU-4c12,3", "0 3"},
                          {"GPU-4C12", ""},
                          {"0,,1", "0"}});
  }
}

TEST(HipVisibility, EachFilterIndexesWhatTheLastLeft) {
  const Environment stacked{
      {"ROCR_VISIBLE_DEVICES", "4,5"}, {"HIP_VISIBLE_DEVICES", "1"}, {"CUDA_VISIBLE_DEVICES", "0"}};
  EXPECT_EQ(labels(hip_visibility(load_machine("frontier-mi250x"), stacked)), "5");
}

}  // namespace moorage
