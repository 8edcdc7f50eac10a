#include <c10/cuda/CUDACachingAllocator.h>

#include "contender.hpp"

// libtorch_cuda normally tells libc10_cuda this; we link only the latter.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*has_context)(DeviceIndex));
}

namespace moorage::bench {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

/// PYTORCH_CUDA_ALLOC_CONF chooses between plain and expandable segments.
class Torch final : public Contender {
 public:
  explicit Torch(std::uint64_t limit) {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    caching::init(1);
    const auto total = static_cast<double>(caching::get()->getMemoryInfo(0).second);
    caching::setMemoryFraction(std::min(1.0, static_cast<double>(limit) / total), 0);
  }
  ~Torch() override { caching::emptyCache(); }

  void* allocate(std::size_t bytes, CUstream stream) override {
    try {
      return caching::raw_alloc_with_stream(bytes, stream);
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  }
  void free(void* pointer, std::size_t /*bytes*/, CUstream /*stream*/) override {
    caching::raw_delete(pointer);
  }
  std::optional<std::uint64_t> mapping_calls() override {
    const caching::DeviceStats stats = caching::getDeviceStats(0);
    return stats.num_device_alloc + stats.num_device_free;
  }
};

}  // namespace

std::unique_ptr<Contender> make_contender(std::string_view /*variant*/, std::uint64_t limit) {
  return std::make_unique<Torch>(limit);
}

}  // namespace moorage::bench
