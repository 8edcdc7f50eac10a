#include <rmm/error.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "contender.hpp"

namespace moorage::bench {
namespace {

constexpr std::size_t kAlignment = 256;

template <typename Resource>
class Rmm final : public Contender {
 public:
  template <typename... Sizes>
  explicit Rmm(Sizes... sizes) : resource_{rmm::mr::cuda_memory_resource{}, sizes...} {}

  void* allocate(std::size_t bytes, CUstream stream) override {
    try {
      return resource_.allocate(cuda::stream_ref{stream}, bytes, kAlignment);
    } catch (const rmm::out_of_memory&) {
      return nullptr;
    }
  }
  void free(void* pointer, std::size_t bytes, CUstream stream) override {
    resource_.deallocate(cuda::stream_ref{stream}, pointer, bytes, kAlignment);
  }

 private:
  Resource resource_;
};

}  // namespace

/// Both take all their memory at once, which is where they fit best.
std::unique_ptr<Contender> make_contender(std::string_view variant, std::uint64_t limit) {
  const std::size_t size = limit / kAlignment * kAlignment;
  if (variant == "arena") return std::make_unique<Rmm<rmm::mr::arena_memory_resource>>(size);
  return std::make_unique<Rmm<rmm::mr::pool_memory_resource>>(size, size);
}

}  // namespace moorage::bench
