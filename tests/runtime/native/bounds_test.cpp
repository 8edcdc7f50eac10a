// Transfers at the end of a block. On the driver alone, the `Native` cases show that the answers
// are those of its own allocations.
#include "driver/graphs.hpp"
#include "runtime/native/pointers.hpp"

namespace moorage::testing {
namespace {

constexpr std::uint64_t kOddSize = 1000;

/// Calls that use a block's memory up to, but not including, an address.
class Transfers {
 public:
  using Call = std::function<CUresult(CUdeviceptr end)>;

  /// `other` is a block of at least 4 KiB.
  Transfers(CUcontext context, CUstream stream, CUdeviceptr other)
      : context_{context}, stream_{stream}, other_{other} {
    add_copies();
    add_sets();
    add_graph_calls();
  }

  void expect(CUresult result, CUdeviceptr end) const {
    for (const auto& [name, call] : calls_) EXPECT_EQ(call(end), result) << name;
    EXPECT_OK(cuda().cuStreamSynchronize(stream_));
  }

 private:
  void add_copies() {
    calls_["from the host"] = [this](CUdeviceptr end) {
      return cuda().cuMemcpyHtoD(end - 64, on_host_.data(), 64);
    };
    calls_["to the host"] = [this](CUdeviceptr end) {
      return cuda().cuMemcpyDtoH(on_host_.data(), end - 64, 64);
    };
    calls_["as a target"] = [this](CUdeviceptr end) {
      return DRIVER(cuMemcpyDtoDAsync)(end - 4, other_, 4, stream_);
    };
    calls_["as a source"] = [this](CUdeviceptr end) {
      return DRIVER(cuMemcpyDtoDAsync)(other_, end - 64, 64, stream_);
    };
    calls_["to a peer"] = [this](CUdeviceptr end) {
      return DRIVER(cuMemcpyPeerAsync)(end - 64, context_, other_, context_, 64, stream_);
    };
    calls_["rows"] = [this](CUdeviceptr end) {
      const CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                               .srcDevice = other_,
                               .srcPitch = 128,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = end - 272,
                               .dstPitch = 128,
                               .WidthInBytes = 16,
                               .Height = 3};
      return DRIVER(cuMemcpy2DAsync)(&copy, stream_);
    };
    calls_["layers"] = [this](CUdeviceptr end) {
      CUDA_MEMCPY3D copy = flat_copy(other_, end - 336, 16);
      copy.srcPitch = copy.dstPitch = 64;
      copy.srcHeight = copy.dstHeight = 4;
      copy.Height = copy.Depth = 2;
      return DRIVER(cuMemcpy3DAsync)(&copy, stream_);
    };
  }

  void add_sets() {
    calls_["bytes"] = [this](CUdeviceptr end) {
      return cuda().cuMemsetD8Async(end - 64, 9, 64, stream_);
    };
    calls_["words"] = [this](CUdeviceptr end) {
      return DRIVER(cuMemsetD32Async)(end - 64, 9, 16, stream_);
    };
    calls_["rows of words"] = [this](CUdeviceptr end) {
      return DRIVER(cuMemsetD2D32Async)(end - 272, 128, 9, 4, 3, stream_);
    };
  }

  void add_graph_calls() {
    calls_["captured"] = [this](CUdeviceptr end) {
      CUgraph graph = nullptr;
      EXPECT_OK(cuda().cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL));
      const CUresult result = DRIVER(cuMemcpyDtoDAsync)(end - 64, other_, 64, stream_);
      EXPECT_OK(cuda().cuStreamEndCapture(stream_, &graph));
      EXPECT_OK(cuda().cuGraphDestroy(graph));
      return result;
    };
    calls_["added copy"] = [this](CUdeviceptr end) {
      return OneNodeGraph{context_}.add(flat_copy(end - 64, other_, 64));
    };
    calls_["added set"] = [this](CUdeviceptr end) {
      return OneNodeGraph{context_}.add(flat_set(end - 64, 64));
    };
    calls_["changed copy"] = [this](CUdeviceptr end) {
      return OneNodeGraph{context_, flat_copy(other_ + 64, other_, 64)}.change(
          flat_copy(end - 64, other_, 64));
    };
    calls_["edited copy"] = [this](CUdeviceptr end) {
      return OneNodeGraph{context_, flat_copy(other_ + 64, other_, 64)}.edit(
          flat_copy(other_, end - 64, 64));
    };
    calls_["edited set"] = [this](CUdeviceptr end) {
      return OneNodeGraph{context_, flat_set(other_, 64)}.edit(flat_set(end - 64, 64));
    };
  }

  CUcontext context_;
  CUstream stream_;
  CUdeviceptr other_;
  std::array<char, 64> on_host_{};
  std::map<std::string, Call> calls_;
};

}  // namespace

TEST_F(Native, ATransferStopsAtTheSizeThatWasAskedFor) {
  const Transfers transfers{context, new_stream(), allocate(4096)};
  for (const std::uint64_t bytes : {kOddSize, 4_MiB + kOddSize}) {
    const CUdeviceptr end = allocate(bytes) + bytes;
    transfers.expect(CUDA_SUCCESS, end);
    fill(end - 400, 5, 400);
    transfers.expect(CUDA_ERROR_INVALID_VALUE, end + 4);
    EXPECT_EQ(byte_at(end - 4), 5);
    EXPECT_OK(cu.cuMemsetD8Async(end + 4, 1, 0, nullptr));
  }
}

TEST_F(Native, AStreamOrderedBlockHasBoundsToo) {
  CUstream stream = new_stream();
  const CUdeviceptr other = allocate_on(stream, 4096);
  const Transfers transfers{context, stream, other};
  const CUdeviceptr block = allocate_on(stream, kOddSize);
  ASSERT_OK(cu.cuStreamSynchronize(stream));
  transfers.expect(CUDA_SUCCESS, block + kOddSize);
  transfers.expect(CUDA_ERROR_INVALID_VALUE, block + kOddSize + 4);
  EXPECT_OK(free_on(stream, block));
  transfers.expect(CUDA_ERROR_INVALID_VALUE, block + kOddSize);
  EXPECT_OK(free_on(stream, other));
}

TEST_F(Native, AFreedBlockIsRefused) {
  const Transfers transfers{context, new_stream(), allocate(4096)};
  for (const std::uint64_t bytes : {kOddSize, 40_MiB}) {
    const CUdeviceptr block = allocate(bytes);
    ASSERT_OK(cu.cuMemFree(block));
    transfers.expect(CUDA_ERROR_INVALID_VALUE, block + bytes);
  }
}

TEST_F(Native, ABatchOrAWordCannotReachTheNextBlock) {
  CUstream stream = new_stream();
  const CUdeviceptr source = allocate(4096);
  const CUdeviceptr end = allocate(kOddSize) + kOddSize;
  EXPECT_OK(DRIVER(cuStreamWriteValue32)(stream, end - 4, 1, 0));
  EXPECT_EQ(DRIVER(cuStreamWriteValue32)(stream, end, 1, 0), CUDA_ERROR_INVALID_VALUE);

  std::array<CUdeviceptr, 2> targets{source + 64, end - 60};
  std::array sources{source, source};
  std::array<std::size_t, 2> sizes{64, 64};
  CUmemcpyAttributes attributes{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  std::size_t first = 0;
  EXPECT_EQ(DRIVER(cuMemcpyBatchAsync)(targets.data(), sources.data(), sizes.data(), 2, &attributes,
                                       &first, 1, stream),
            CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(cu.cuStreamSynchronize(stream));
}

TEST_F(Native, ACapturedSetIsRefusedWithItsGraph) {
  const CUdeviceptr block = allocate(kOddSize);
  CUstream stream = new_stream();
  CUgraph graph = nullptr;
  ASSERT_OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_OK(cu.cuMemsetD8Async(block, 1, kOddSize + 4, stream));
  ASSERT_OK(cu.cuStreamEndCapture(stream, &graph));
  CUgraphExec executable = nullptr;
  EXPECT_EQ(DRIVER(cuGraphInstantiateWithFlags)(&executable, graph, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(cu.cuGraphDestroy(graph));
}

TEST_F(Native, AMissingContextIsReportedBeforeAnOverrun) {
  const CUdeviceptr block = allocate(kOddSize);
  ASSERT_OK(cu.cuCtxSetCurrent(nullptr));
  EXPECT_EQ(cu.cuMemsetD8Async(block, 1, kOddSize + 1, nullptr), CUDA_ERROR_INVALID_CONTEXT);
}

TEST_F(Served, ASizeThatOverflowsIsRefused) {
  const CUdeviceptr block = allocate(kOddSize);
  EXPECT_EQ(DRIVER(cuMemsetD2D8Async)(block, std::uint64_t{1} << 63, 1, 4, 3, nullptr),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Served, ALibrarysBlocksAreAsLenientAsItsOwnCache) {
  const Transfers transfers{context, new_stream(), allocate(4096)};
  moorage_client* client = nullptr;
  void* block = nullptr;
  ASSERT_DONE(moorage_client_get(shared_pool(), "library", &client));
  ASSERT_DONE(moorage_allocate(client, kOddSize, nullptr, &block));
  transfers.expect(CUDA_SUCCESS, address_of(block) + kOddSize + 4);
  ASSERT_DONE(moorage_free(block, MOORAGE_STREAM_ORIGIN));
  transfers.expect(CUDA_SUCCESS, address_of(block) + kOddSize);

  const CUdeviceptr own = allocate(kOddSize);
  ASSERT_OK(cu.cuMemFree(own));
  transfers.expect(CUDA_ERROR_INVALID_VALUE, own + kOddSize);
}

}  // namespace moorage::testing
