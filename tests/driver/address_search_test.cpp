// Our kernel that looks for addresses.

#include "driver/gpu/address_search.hpp"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "driver/fixture.hpp"
#include "driver/gpu/globals.hpp"

namespace moorage::testing {
namespace {

using gpu::AddressSearch;
using ::testing::Optional;
using ::testing::UnorderedElementsAreArray;

class AddressSearches : public DriverTest {
 protected:
  static constexpr std::uint64_t kBytes = 3_MiB;
  static constexpr std::uint64_t kFirst = 0x7f00'0000'0000;
  static constexpr AddressSearch::Windows kWindows{
      {{12_GiB, 20_GiB}, {}, {64_GiB, 68_GiB}, {kFirst, kFirst + 1024_GiB}}};

  void SetUp() override {
    DriverTest::SetUp();
    scope.emplace(device.emplace(0));
    search.kernel().compile();
    address = allocate(kBytes);
  }
  void TearDown() override { EXPECT_OK(cu.cuMemFree(address)); }

  auto find(std::uint64_t start = 0, std::uint64_t end = kBytes) {
    EXPECT_OK(cu.cuMemcpyHtoD(address, words.data(), kBytes));
    EXPECT_OK(cu.cuCtxSynchronize());
    const AddressSearch::Range memory{address + start, address + end};
    return search.find({&memory, 1}, {}, kWindows);
  }

  std::optional<gpu::Device> device;
  std::optional<gpu::Device::Scope> scope;
  AddressSearch search;
  CUdeviceptr address = 0;
  std::vector<std::uint64_t> words = std::vector<std::uint64_t>(kBytes / 8);
};

TEST_F(AddressSearches, FindEachWordInAWindowWhereverItLiesAndEachTime) {
  std::mt19937_64 random{1};
  for (std::uint64_t& word : words) word = random() | std::uint64_t{1} << 60;
  words[5] = 12_GiB - 1;
  words[6] = 20_GiB;
  std::vector<std::uint64_t> expected{12_GiB, 20_GiB - 1, 65_GiB};
  words[0] = expected[0];
  words[1] = expected[1];
  words.back() = expected[2];
  for (std::size_t at = 7; at < words.size() - 1; at += 1 + random() % 500) {
    words[at] = expected.emplace_back(kFirst + at * 2_MiB + random() % 2_MiB);
  }
  for (int time = 0; time < 2; ++time) {
    EXPECT_THAT(find(), Optional(UnorderedElementsAreArray(expected)));
  }
  EXPECT_THAT(find(0, 32), Optional(UnorderedElementsAreArray({expected[0], expected[1]})));
  EXPECT_THAT(find(16, 48), Optional(::testing::IsEmpty()));
}

TEST_F(AddressSearches, ReportAGranuleOnce) {
  for (std::size_t at = 0; at < words.size(); ++at) words[at] = 13_GiB + at;
  EXPECT_THAT(find(), Optional(::testing::SizeIs(1)));
}

TEST_F(AddressSearches, SayWhenThereAreTooManyAndThenWorkAgain) {
  for (std::size_t at = 0; at < 50'000; ++at) words[at] = kFirst + at * 2_MiB;
  EXPECT_EQ(find(), std::nullopt);
  EXPECT_THAT(find(0, 64), Optional(::testing::SizeIs(8)));
}

TEST_F(AddressSearches, ReadWhatMayHaveBeenFreedThroughCopies) {
  words[1] = 13_GiB;
  words[2_MiB / 8] = 14_GiB;
  static_cast<void>(find());
  // Last, since on the simulator a later mapping could take its address.
  const CUdeviceptr gone = allocate(4_MiB);
  ASSERT_OK(cu.cuMemFree(gone));
  const std::array<AddressSearch::Range, 3> unsure{
      {{address, address + 2_MiB}, {gone, gone + 8}, {address + 2_MiB, address + 2_MiB + 8}}};
  EXPECT_THAT(search.find({}, unsure, kWindows),
              Optional(UnorderedElementsAreArray({13_GiB, 14_GiB})));
}

TEST_F(AddressSearches, FindAModulesVariableThatNobodyHasLookedUp) {
  // The simulator loads only a module that has the names of one of moorage's own.
  constexpr const char* kPtx = R"(
.version 6.0
.target sm_50
.address_size 64
.visible .global .align 8 .b8 moorage_workspace[1572864];
.visible .entry moorage_digest(.param .u64 address) {
  .reg .b64 %address;
  ld.param.u64 %address, [address];
  st.global.u64 [moorage_workspace], %address;
  ret;
})";
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  ASSERT_OK(cu.cuModuleLoadData(&module, kPtx));
  ASSERT_OK(cu.cuModuleGetFunction(&function, module, "moorage_digest"));
  std::set<std::uint64_t> known;
  const auto found = gpu::find_globals(search.drivers_window(), 0, known);
  CUdeviceptr variable = 0;
  ASSERT_OK(cu.cuModuleGetGlobal(&variable, nullptr, module, "moorage_workspace"));
  EXPECT_EQ(std::ranges::count(found, variable, &AddressSearch::Range::start), 1);
}

TEST_F(AddressSearches, StillFindAVariableOnceTheFirstOfItsRunHasGone) {
  // The driver's small allocations cannot be told from variables, and are easier to place.
  constexpr std::uint64_t kRun = AddressSearch::kLargestCopied;
  std::set<CUdeviceptr> all;
  CUdeviceptr first = 0;
  for (int count = 0; first == 0 && count < 16384; ++count) {
    const CUdeviceptr run = round_down(*all.insert(allocate(4_KiB)).first, kRun);
    const auto next = all.upper_bound(run);
    if (all.contains(run) && next != all.end() && *next < run + kRun) first = run;
  }
  ASSERT_NE(first, 0U);
  const CUdeviceptr later = *all.upper_bound(first);
  ASSERT_OK(cu.cuMemsetD8Async(later, 0, 8, nullptr));
  ASSERT_OK(cu.cuCtxSynchronize());
  std::set<std::uint64_t> known;
  const auto times_found = [&] {
    return std::ranges::count(gpu::find_globals(search.drivers_window(), 0, known), later,
                              &AddressSearch::Range::start);
  };
  EXPECT_EQ(times_found(), 1);
  all.erase(first);
  ASSERT_OK(cu.cuMemFree(first));
  for (int time = 0; time < 2; ++time) EXPECT_EQ(times_found(), 1);
  for (const CUdeviceptr one : all) EXPECT_OK(cu.cuMemFree(one));
}

TEST_F(AddressSearches, LookWherePinnedMemoryAndTheDriversOwnLie) {
  const auto [start, end] = search.drivers_window();
  EXPECT_TRUE(start <= address && address < end) << std::hex << address << " " << start;
}

}  // namespace
}  // namespace moorage::testing
