#include "driver/gpu/virtual_memory.hpp"

#include <vector>

namespace moorage::gpu {
namespace {

CUmemAllocationProp page_properties(const Device& device, Tier tier) {
  const Device::Abilities& can = device.abilities();
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  // This, and access by network cards, are fixed at creation.
  if (can.exports_pages) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  if (tier == Tier::host) {
    properties.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, can.host_numa_node};
    return properties;
  }
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal()};
  properties.allocFlags.gpuDirectRDMACapable = can.pages_reach_network ? 1 : 0;
  return properties;
}

}  // namespace

std::uint64_t smallest_page(const Device& device) {
  const CUmemAllocationProp properties = page_properties(device, Tier::device);
  std::size_t bytes = 0;
  cuda().check(
      cuda().cuMemGetAllocationGranularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      "reading the GPU's page size");
  return bytes;
}

std::optional<std::uint64_t> reserve_addresses(std::uint64_t bytes, std::uint64_t alignment) {
  CUdeviceptr start = 0;
  const CUresult result = cuda().cuMemAddressReserve(&start, bytes, alignment, 0, 0);
  if (!had_room(result, "reserving addresses")) return std::nullopt;
  return start;
}

void free_addresses(std::uint64_t start, std::uint64_t bytes) {
  cuda().check(cuda().cuMemAddressFree(start, bytes), "returning addresses");
}

std::optional<PageHandle> create_page(const Device& device, Tier tier, std::uint64_t bytes) {
  CUmemAllocationProp properties = page_properties(device, tier);
  PageHandle page = 0;
  CUresult result = cuda().cuMemCreate(&page, bytes, &properties, 0);
  // No attribute says whether a driver can export host pages too.
  if (tier == Tier::host &&
      (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_INVALID_VALUE)) {
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
    result = cuda().cuMemCreate(&page, bytes, &properties, 0);
  }
  if (!had_room(result, "taking a page from the driver")) return std::nullopt;
  return page;
}

std::string refusal_of_host_pages(const Device& device) try {
  if (const auto page = create_page(device, Tier::host, smallest_page(device))) {
    if_possible([&] { release_page(*page); });
  }
  return {};
} catch (const CudaError& error) {
  return error.what();
}

void release_page(PageHandle page) {
  cuda().check(cuda().cuMemRelease(page), "returning a page to the driver");
}

bool map_page(std::uint64_t address, std::uint64_t bytes, PageHandle page) {
  return had_room(cuda().cuMemMap(address, bytes, 0, page, 0), "mapping a page");
}

void unmap_page(std::uint64_t address, std::uint64_t bytes) {
  cuda().check(cuda().cuMemUnmap(address, bytes), "unmapping an idle page");
}

bool grant_access(std::uint64_t start, std::uint64_t bytes, std::span<const int> ordinals) {
  std::vector<CUmemAccessDesc> access;
  for (const int ordinal : ordinals) {
    access.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, ordinal}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  }
  return had_room(cuda().cuMemSetAccess(start, bytes, access.data(), access.size()),
                  "giving a GPU access to pages");
}

Descriptor export_page(PageHandle page) {
  int fd = -1;
  cuda().check(
      cuda().cuMemExportToShareableHandle(&fd, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
      "exporting a page");
  return Descriptor{fd};
}

bool map_imported_page(std::uint64_t address, std::uint64_t bytes, const Descriptor& page) {
  PageHandle handle = 0;
  cuda().check(cuda().cuMemImportFromShareableHandle(
                   &handle, reinterpret_cast<void*>(std::intptr_t{page.get()}),
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
               "importing a shared page");
  const CUresult result = cuda().cuMemMap(address, bytes, 0, handle, 0);
  cuda().cuMemRelease(handle);
  return had_room(result, "mapping a shared page");
}

}  // namespace moorage::gpu
