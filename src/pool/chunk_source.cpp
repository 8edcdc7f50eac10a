#include "pool/chunk_source.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "base/bytes.hpp"
#include "pool/page_directory.hpp"

namespace moorage::pool {
namespace {

using Chunk = ChunkSource::Chunk;

/// Calls `allocate(bytes)`, which returns an address or zero. Large allocations are page-aligned
/// in practice but not by promise, so one that is not is made again with a page to spare.
template <typename Allocate, typename Free>
std::optional<Chunk> allocate_aligned(std::uint64_t bytes, Allocate allocate, Free free) {
  std::uint64_t base = allocate(bytes);
  if (base % kSmallestPage != 0) {
    free(base);
    base = allocate(bytes + kSmallestPage);
  }
  if (base == 0) return std::nullopt;
  const std::uint64_t start = round_up(base, kSmallestPage);
  return Chunk{.base = base, .extent = {start, start + bytes}};
}

std::uint64_t address_or_zero(CUresult result, CUdeviceptr address) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return 0;
  cuda().check(result, "taking memory from the driver");
  return address;
}

void driver_free(std::uint64_t base) {
  cuda().check(cuda().cuMemFree(base), "returning memory to the driver");
}

class PlainSource final : public ChunkSource {
 public:
  PlainSource(const Device& device, const PoolSettings& settings, const StoreCounters& counters)
      : device_{device},
        counters_{counters},
        limit_{settings.limit},
        headroom_{settings.headroom_on(device.total_bytes())} {}

  std::optional<Chunk> allocate(std::uint64_t bytes) override {
    const auto take = [](std::uint64_t size) {
      CUdeviceptr address = 0;
      const CUresult result = cuda().cuMemAlloc(&address, size);
      return address_or_zero(result, address);
    };
    std::optional<Chunk> chunk = allocate_aligned(bytes, take, driver_free);
    if (chunk) chunk->device_bytes = bytes;
    return chunk;
  }

  void free(const Chunk& chunk) override { driver_free(chunk.base); }

  [[nodiscard]] std::uint64_t room() const override {
    return round_down(
        std::min(excess(limit_, counters_.held), excess(device_.free_bytes(), headroom_)),
        kSmallestPage);
  }

  [[nodiscard]] bool is_plain() const override { return true; }

  void allow_peer(int ordinal) override {
    const Device::Scope on_peer{peers_.emplace_back(ordinal)};
    const CUresult result = cuda().cuCtxEnablePeerAccess(device_.context(), 0);
    if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
      cuda().check(result, "letting another GPU use the pool");
    }
  }

 private:
  const Device& device_;
  const StoreCounters& counters_;
  std::uint64_t limit_;
  std::uint64_t headroom_;
  std::deque<Device> peers_;  ///< Access lasts only as long as their contexts.
};

/// Managed or system memory, whose pages the driver places when they are first touched. Untouched
/// pages do not show in its figures, so we keep a ledger: each chunk is promised the device memory
/// that is left, and the rest of it is advised to stay on the host.
class UnifiedSource final : public ChunkSource {
 public:
  UnifiedSource(const Device& device, const PoolSettings& settings, const StoreCounters& counters)
      : device_{device},
        counters_{counters},
        managed_{settings.memory == MOORAGE_MEMORY_MANAGED},
        limit_{settings.limit},
        headroom_{settings.headroom_on(device.total_bytes())},
        // An integrated GPU's memory is the host's already.
        host_limit_{
            device.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0 ? 0 : settings.host_limit_here()},
        can_advise_{device.attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0 &&
                    cuda().cuMemAdvise != nullptr && cuda().cuMemPrefetchAsync != nullptr} {
    if (!managed_ && device.attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) == 0) {
      throw RequestError{
          "memory mode 'system' needs HMM or ATS, and this GPU has neither; use 'auto', or run "
          "`moorage doctor` to see what is missing"};
    }
    if (managed_ && device.attribute(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY) == 0) {
      throw RequestError{"memory mode 'managed' is not supported by this GPU; use 'overflow'"};
    }
    if (managed_ && can_advise_) {
      cuda().check(cuda().cuStreamCreate(&prefetch_stream_, CU_STREAM_NON_BLOCKING),
                   "creating a stream for prefetching");
    }
  }
  UnifiedSource(const UnifiedSource&) = delete;
  UnifiedSource& operator=(const UnifiedSource&) = delete;
  ~UnifiedSource() override {
    if (prefetch_stream_ != nullptr) cuda().cuStreamDestroy(prefetch_stream_);
  }

  std::optional<Chunk> allocate(std::uint64_t bytes) override {
    free_before_promises_ =
        std::max(counters_.held == 0 ? 0 : free_before_promises_, device_.free_bytes());
    const std::uint64_t on_device = std::min(bytes, device_room());
    if (bytes - on_device > host_room()) return std::nullopt;
    std::optional<Chunk> chunk = managed_ ? allocate_managed(bytes) : allocate_system(bytes);
    if (!chunk) return chunk;
    chunk->device_bytes = on_device;
    chunk->host_bytes = bytes - on_device;
    if (chunk->host_bytes > 0 && !std::exchange(overflow_announced_, true)) {
      announce_overflow(device_, counters_.held + on_device, host_limit_);
    }
    try {
      if (can_advise_) advise(*chunk);
    } catch (const CudaError&) {
      free(*chunk);
      throw;
    }
    return chunk;
  }

  void free(const Chunk& chunk) override {
    if (!managed_) {
      munmap(reinterpret_cast<void*>(chunk.base), chunk.extent.size() + kSmallestPage);
      return;
    }
    if (prefetch_stream_ != nullptr) cuda().cuStreamSynchronize(prefetch_stream_);
    driver_free(chunk.base);
  }

  [[nodiscard]] std::uint64_t room() const override { return device_room() + host_room(); }

  [[nodiscard]] std::uint64_t device_room() const override {
    const std::uint64_t promised = counters_.held;
    std::uint64_t free = device_.free_bytes();
    // The driver's figure covers what others took; ours covers promises not yet touched. More free
    // now than before the promises means that others have left.
    free = std::min(free, excess(std::max(free, free_before_promises_), promised));
    return round_down(std::min(excess(limit_, promised), excess(free, headroom_)), kSmallestPage);
  }

  [[nodiscard]] bool is_plain() const override { return false; }
  /// Every GPU can reach unified memory already.
  void allow_peer(int /*ordinal*/) override {}

 private:
  [[nodiscard]] std::uint64_t host_room() const {
    return round_down(excess(host_limit_, counters_.host), kSmallestPage);
  }

  static std::optional<Chunk> allocate_managed(std::uint64_t bytes) {
    const auto take = [](std::uint64_t size) {
      CUdeviceptr address = 0;
      const CUresult result = cuda().cuMemAllocManaged(&address, size, CU_MEM_ATTACH_GLOBAL);
      return address_or_zero(result, address);
    };
    return allocate_aligned(bytes, take, driver_free);
  }

  static std::optional<Chunk> allocate_system(std::uint64_t bytes) {
    void* mapping = mmap(nullptr, bytes + kSmallestPage, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return std::nullopt;
    const auto base = reinterpret_cast<std::uint64_t>(mapping);
    const std::uint64_t start = round_up(base, kSmallestPage);
    // Large pages make the GPU's faults fewer; without them it only runs slower.
    madvise(reinterpret_cast<void*>(start), bytes, MADV_HUGEPAGE);
    return Chunk{.base = base, .extent = {start, start + bytes}};
  }

  void advise(const Chunk& chunk) const {
    const auto give = [](Extent pages, CUmem_advise advice, CUmemLocation location) {
      if (pages.empty()) return;
      cuda().check(cuda().cuMemAdvise(pages.start, pages.size(), advice, location),
                   "advising the driver where pages belong");
    };
    const Extent near{chunk.extent.start, chunk.extent.start + chunk.device_bytes};
    const Extent far{near.end, chunk.extent.end};
    CUmemLocation host{};
    host.type = CU_MEM_LOCATION_TYPE_HOST;
    give(near, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, device_.location());
    give(far, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, host);
    // With a mapping in place, the GPU reads host pages where they are instead of faulting.
    give(far, CU_MEM_ADVISE_SET_ACCESSED_BY, device_.location());
    if (managed_ && !near.empty()) {
      cuda().check(cuda().cuMemPrefetchAsync(near.start, near.size(), device_.location(), 0,
                                             prefetch_stream_),
                   "prefetching managed memory");
    }
  }

  const Device& device_;
  const StoreCounters& counters_;
  bool managed_;
  std::uint64_t limit_;
  std::uint64_t headroom_;
  std::uint64_t host_limit_;
  bool can_advise_;
  CUstream prefetch_stream_ = nullptr;
  std::uint64_t free_before_promises_ = 0;
  bool overflow_announced_ = false;
};

}  // namespace

std::unique_ptr<ChunkSource> ChunkSource::open(const Device& device, const PoolSettings& settings,
                                               StoreCounters& counters) {
  if (settings.memory == MOORAGE_MEMORY_MANAGED || settings.memory == MOORAGE_MEMORY_SYSTEM) {
    return std::make_unique<UnifiedSource>(device, settings, counters);
  }
  return std::make_unique<PlainSource>(device, settings, counters);
}

}  // namespace moorage::pool
