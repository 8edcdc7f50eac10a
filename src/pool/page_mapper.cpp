#include "pool/page_mapper.hpp"

#include <algorithm>
#include <bit>

#include "base/bytes.hpp"
#include "pool/page_directory.hpp"

namespace moorage::pool {
namespace {

/// The driver's cost is per page whatever its size, and the waste at the ends of blocks is in
/// proportion to that size. About this many pages in a full pool keep both small.
constexpr std::uint64_t kPagesWhenFull = 4096;
constexpr std::uint64_t kLargestPage = 32_MiB;
/// Spare addresses let a block be placed in a row however scattered the free pages are.
constexpr std::uint64_t kAddressesPerByte = 12;

CUmemAccessDesc access_for(CUmemLocation location) {
  return {.location = location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

}  // namespace

PageMapper::PageMapper(const Device& device, const PoolSettings& settings, StoreCounters& counters)
    : device_{device},
      counters_{counters},
      limit_{settings.limit},
      headroom_{settings.headroom_on(device.total_bytes())},
      access_{access_for(device.location())} {
  CUmemAllocationProp& on_device = properties_[Tier::device];
  on_device.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  on_device.location = device.location();
  // Both are fixed at creation: export to other processes, and access by network cards.
  if (device.attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0) {
    on_device.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  on_device.allocFlags.gpuDirectRDMACapable =
      device.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0 ? 1 : 0;

  CUmemAllocationProp& on_host = properties_[Tier::host];
  on_host.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  on_host.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  on_host.location.id = std::max(0, device.attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID));
  // An integrated GPU's memory is the host's already.
  if (settings.memory == MOORAGE_MEMORY_OVERFLOW &&
      device.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) == 0) {
    host_limit_ = settings.host_limit_here();
  }

  std::size_t granularity = 0;
  cuda().check(cuda().cuMemGetAllocationGranularity(&granularity, &on_device,
                                                    CU_MEM_ALLOC_GRANULARITY_MINIMUM),
               "reading the GPU's page size");
  const std::uint64_t capacity = std::min(limit_, device.total_bytes());
  page_bytes_ = std::max({std::min(std::bit_floor(capacity / kPagesWhenFull), kLargestPage),
                          kSmallestPage, granularity});
  reserve(round_up(capacity + host_limit_ + 1, page_bytes_));
  counters_.page_bytes = page_bytes_;
}

void PageMapper::reserve(std::uint64_t capacity) {
  // Some platforms have few addresses to give.
  for (std::uint64_t factor = kAddressesPerByte;; factor /= 2) {
    CUdeviceptr start = 0;
    const CUresult result =
        cuda().cuMemAddressReserve(&start, capacity * factor, page_bytes_, 0, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY && factor > 1) continue;
    cuda().check(result, "reserving addresses for the pool");
    addresses_ = {start, start + capacity * factor};
    return;
  }
}

PageMapper::~PageMapper() {
  for (std::size_t index = 0; index < pages_.size(); ++index) {
    if (!pages_[index].mapped) continue;
    cuda().cuMemUnmap(addresses_.start + index * page_bytes_, page_bytes_);
    cuda().cuMemRelease(pages_[index].handle);
  }
  for (const auto& spares : spares_.values) {
    for (const CUmemGenericAllocationHandle handle : spares) cuda().cuMemRelease(handle);
  }
  cuda().cuMemAddressFree(addresses_.start, addresses_.size());
}

std::uint64_t PageMapper::room(Tier tier) const {
  std::uint64_t budget =
      tier == Tier::host ? excess(host_limit_, counters_.host) : excess(limit_, counters_.held);
  if (tier == Tier::device && budget >= page_bytes_) {
    budget = std::min(budget, excess(device_.free_bytes(), headroom_));
  }
  return spare_bytes(tier) + round_down(budget, page_bytes_);
}

void PageMapper::add_spares(Tier tier, std::uint64_t bytes) {
  for (bytes = std::min(bytes, room(tier)); spare_bytes(tier) < bytes;) {
    CUmemGenericAllocationHandle handle = 0;
    const CUresult result = cuda().cuMemCreate(&handle, page_bytes_, &properties_[tier], 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return;
    cuda().check(result, "taking a page from the driver");
    spares_[tier].push_back(handle);
    if (tier == Tier::host) {
      counters_.host += page_bytes_;
    } else {
      counters_.add_held(page_bytes_);
    }
  }
}

bool PageMapper::map(Extent pages, Tier tier) {
  pages_.resize(std::max(pages_.size(), index_of(pages.end)));
  for (std::uint64_t page = pages.start; page < pages.end; page += page_bytes_) {
    // Left by an earlier failure that could not be undone at the time.
    if (pages_[index_of(page)].mapped) unmap(page);
  }
  CUresult result = CUDA_SUCCESS;
  std::uint64_t end = pages.start;
  while (end < pages.end) {
    result = cuda().cuMemMap(end, page_bytes_, 0, spares_[tier].back(), 0);
    if (result != CUDA_SUCCESS) break;
    pages_[index_of(end)] = {.handle = spares_[tier].back(), .tier = tier, .mapped = true};
    spares_[tier].pop_back();
    end += page_bytes_;
  }
  if (result == CUDA_SUCCESS) result = grant(pages, access_);
  ++counters_.takes;
  if (result == CUDA_SUCCESS) return true;

  for (std::uint64_t page = pages.start; page < end; page += page_bytes_) unmap(page);
  if (result != CUDA_ERROR_OUT_OF_MEMORY) cuda().fail(result, "mapping memory into the pool");
  return false;
}

void PageMapper::unmap(std::uint64_t page) {
  cuda().check(cuda().cuMemUnmap(page, page_bytes_), "unmapping an idle page");
  Page& entry = pages_[index_of(page)];
  entry.mapped = false;
  spares_[entry.tier].push_back(entry.handle);
}

void PageMapper::release_spares() {
  for (const Tier tier : {Tier::device, Tier::host}) {
    for (auto& spares = spares_[tier]; !spares.empty(); spares.pop_back()) {
      cuda().check(cuda().cuMemRelease(spares.back()), "returning a page to the driver");
      (tier == Tier::host ? counters_.host : counters_.held) -= page_bytes_;
    }
  }
}

CUresult PageMapper::grant(Extent pages, const std::vector<CUmemAccessDesc>& access) const {
  return cuda().cuMemSetAccess(pages.start, pages.size(), access.data(), access.size());
}

void PageMapper::allow_peer(int ordinal) {
  if (std::ranges::any_of(access_, [&](const auto& a) { return a.location.id == ordinal; })) return;
  CUmemLocation peer = device_.location();
  peer.id = ordinal;
  for (std::size_t index = 0; index < pages_.size(); ++index) {
    if (!pages_[index].mapped) continue;
    const std::uint64_t page = addresses_.start + index * page_bytes_;
    cuda().check(grant({page, page + page_bytes_}, {access_for(peer)}),
                 "letting another GPU use the pool");
  }
  access_.push_back(access_for(peer));
}

CUmemGenericAllocationHandle PageMapper::shareable_handle(std::uint64_t page) const {
  const Page& entry = pages_[index_of(page)];
  if (entry.tier == Tier::host) {
    throw Error{
        "a block that overflowed to host memory cannot be shared with another process; "
        "send a copy, or raise the pool's limit"};
  }
  if (properties_[Tier::device].requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE) {
    throw Error{"this driver cannot export pages to another process; use memory mode 'plain'"};
  }
  return entry.handle;
}

}  // namespace moorage::pool
