#include "driver/gpu/allocations.hpp"

namespace moorage::gpu {

std::uint64_t allocate_plain(std::uint64_t bytes) {
  CUdeviceptr address = 0;
  const CUresult result = cuda().cuMemAlloc(&address, bytes);
  return had_room(result, "taking memory from the driver") ? address : 0;
}

std::uint64_t allocate_managed(std::uint64_t bytes) {
  CUdeviceptr address = 0;
  const CUresult result = cuda().cuMemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL);
  return had_room(result, "taking managed memory from the driver") ? address : 0;
}

void free_allocation(std::uint64_t address) {
  cuda().check(cuda().cuMemFree(address), "returning memory to the driver");
}

bool wait_as_a_free_does() {
  const std::uint64_t address = allocate_plain(1);
  if (address != 0) free_allocation(address);
  return address != 0;
}

Device open_peer_access(const Device& owner, int peer) {
  Device device{peer};
  const Device::Scope on_peer{device};
  const CUresult result = cuda().cuCtxEnablePeerAccess(owner.context()->handle(), 0);
  if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
    cuda().check(result, "letting another GPU use the pool");
  }
  return device;
}

LegacyHandle export_allocation(std::uint64_t address) {
  LegacyHandle handle{};
  cuda().check(cuda().cuIpcGetMemHandle(&handle, address), "exporting a block");
  return handle;
}

std::uint64_t import_allocation(const LegacyHandle& handle) {
  CUdeviceptr address = 0;
  cuda().check(cuda().cuIpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
               "opening a shared block");
  return address;
}

void close_allocation(std::uint64_t address) {
  cuda().check(cuda().cuIpcCloseMemHandle(address), "closing a shared block");
}

void advise(const Device& device, std::uint64_t start, std::uint64_t bytes, Location side) {
  if (bytes == 0) return;
  const auto give = [&](CUmem_advise advice, CUmemLocation location) {
    cuda().check(cuda().cuMemAdvise(start, bytes, advice, location),
                 "advising the driver where pages belong");
  };
  const CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal()};
  const CUmemLocation host{CU_MEM_LOCATION_TYPE_HOST, 0};
  give(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, side == Location::device ? gpu : host);
  if (side == Location::host) give(CU_MEM_ADVISE_SET_ACCESSED_BY, gpu);
}

Prefetcher::Prefetcher(const Device& device) : ordinal_{device.ordinal()} {}

Prefetcher::~Prefetcher() {
  if_possible([&] {
    if (has_stream()) cuda().cuStreamDestroy(stream_);
  });
}

void Prefetcher::fetch(std::uint64_t start, std::uint64_t bytes) {
  if (bytes == 0) return;
  if (!has_stream()) {
    cuda().check(cuda().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING),
                 "creating a stream for prefetching");
    resets_ = Context::resets_of(ordinal_);
  }
  cuda().check(
      cuda().cuMemPrefetchAsync(start, bytes, {CU_MEM_LOCATION_TYPE_DEVICE, ordinal_}, 0, stream_),
      "prefetching managed memory");
}

void Prefetcher::wait() const {
  if (has_stream()) cuda().check(cuda().cuStreamSynchronize(stream_), "waiting for prefetches");
}

}  // namespace moorage::gpu
