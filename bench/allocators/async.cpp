// The driver's stream-ordered pool, which is what cudaMallocAsync calls.
#include "base/shared_library.hpp"
#include "contender.hpp"
#include "driver/table/cuda.hpp"

namespace moorage::bench {
namespace {

class Async final : public Contender {
 public:
  explicit Async(std::uint64_t limit) {
    const SharedLibrary driver{"libcuda.so.1"};
    decltype(&cuMemPoolCreate) create = nullptr;
    decltype(&cuMemPoolSetAttribute) set = nullptr;
    driver.require("cuMemPoolCreate", create);
    driver.require("cuMemPoolSetAttribute", set);
    driver.require("cuMemPoolDestroy", destroy_);
    driver.require("cuMemAllocFromPoolAsync", allocate_);
    driver.require("cuMemFreeAsync", free_);

    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.maxSize = limit;
    cuda().check(create(&pool_, &properties), "creating a driver pool");
    cuuint64_t keep_all = UINT64_MAX;
    cuda().check(set(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all), "keeping its memory");
  }
  ~Async() override {
    cuda().cuCtxSynchronize();
    destroy_(pool_);
  }

  void* allocate(std::size_t bytes, CUstream stream) override {
    CUdeviceptr address = 0;
    const CUresult result = allocate_(&address, bytes, pool_, stream);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    cuda().check(result, "allocating");
    return reinterpret_cast<void*>(address);
  }
  void free(void* pointer, std::size_t /*bytes*/, CUstream stream) override {
    cuda().check(free_(reinterpret_cast<CUdeviceptr>(pointer), stream), "freeing");
  }

 private:
  CUmemoryPool pool_ = nullptr;
  decltype(&cuMemPoolDestroy) destroy_ = nullptr;
  decltype(&cuMemAllocFromPoolAsync) allocate_ = nullptr;
  decltype(&cuMemFreeAsync) free_ = nullptr;
};

}  // namespace

std::unique_ptr<Contender> make_contender(std::string_view /*variant*/, std::uint64_t limit) {
  return std::make_unique<Async>(limit);
}

}  // namespace moorage::bench
