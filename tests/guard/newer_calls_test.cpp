// Functions that came after CUDA 13.0, with stand-ins for the driver's.

#include "guard/newer_calls.hpp"

#include <gtest/gtest.h>

#include "guard/other_devices.hpp"
#include "guard/through_guard.hpp"
#include "guard/work_feed.hpp"

namespace moorage::guard {
namespace {

template <typename... Arguments>
CUresult succeed_as(const char* symbol, Arguments... arguments) {
  return through_guard(symbol, +[](Arguments...) { return CUDA_SUCCESS; })(arguments...);
}

TEST(NewerCalls, AFabricCopyNamesItsPointersAndNotItsEndpoints) {
  using Place = FabricCopy::Place;
  const FabricCopy copy{
      .source = {Place::endpoint, 7}, .target = {Place::pointer, 0x1000}, .bytes = 64};
  Description it;
  describe::fabric_copies(it, 1, &copy, 0);
  EXPECT_EQ(it.work.kind, Work::Kind::transfer);
  ASSERT_EQ(it.work.spans.size(), 1U);
  EXPECT_EQ(it.work.spans[0].address, 0x1000U);
  EXPECT_EQ(it.work.spans[0].bytes, 64U);
}

TEST(NewerCalls, PagesOfALocalityDomainCountForItsDevice) {
  CUcontext context = nullptr;
  ASSERT_EQ(GUARDED(cuInit)(0), CUDA_SUCCESS);
  ASSERT_EQ(GUARDED(cuDevicePrimaryCtxRetain)(&context, 1), CUDA_SUCCESS);
  CUmemAllocationProp properties{};
  properties.location.type = static_cast<CUmemLocationType>(kLocalityDomain);
  properties.location.id = 0x0301;  // Domain 3 of device 1.
  Pages pages = 1;
  succeed_as("cuMemCreate", &pages, size_t{4096}, &std::as_const(properties), 0ULL);
  OutsideUse use{};
  ASSERT_EQ(outside_use(1, &use, 1), 1U);
  EXPECT_EQ(use.bytes, 4096U);
}

TEST(NewerCalls, ACaptureForGraphicsIsACaptureAfterWhichNoPageMoves) {
  auto* const stream = reinterpret_cast<CUstream>(0x50);
  succeed_as("cuStreamBeginCaptureToCig", stream, static_cast<void*>(nullptr));
  EXPECT_TRUE(is_listed_as_capturing(stream));
  succeed_as("cuStreamEndCaptureToCig", stream);
  EXPECT_FALSE(is_listed_as_capturing(stream));
  EXPECT_STREQ(engine_in_use(), "a graphics queue");
}

}  // namespace
}  // namespace moorage::guard
