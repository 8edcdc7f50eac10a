// What the driver says of an address. The answers are those of an H100 with driver 580.

#include <cstring>

#include "base/bytes.hpp"
#include "simulator/cuda/driver.hpp"

namespace moorage::simulated {
namespace {

/// A copy of the first `bytes` of `value` is the answer.
struct PointerAttribute {
  std::uint64_t value = 0;
  std::size_t bytes = 0;
};

PointerAttribute narrow(std::uint64_t value) { return {value, 4}; }
PointerAttribute wide(std::uint64_t value) { return {value, 8}; }

/// An allocation, or the reservation around a mapped page.
Range range_around(Driver& state, std::uint64_t start, const Mapping& mapping) {
  if (mapping.kind != Mapping::Kind::reserved) return {start, mapping.bytes};
  const auto& [address, bytes] = *std::prev(state.reservations.upper_bound(start));
  return {address, bytes};
}

CUmemoryPool handle_of(Driver& state, const std::shared_ptr<Mempool>& mempool) {
  for (const auto& [handle, one] : state.mempools) {
    if (one == mempool) return handle;
  }
  return nullptr;
}

PointerAttribute attribute_of(Driver& state, std::uint64_t start, const Mapping& mapping,
                              CUpointer_attribute which, std::uint64_t address) {
  using enum Mapping::Kind;
  const bool is_on_host = mapping.pages->storage.label().on_host;
  const bool is_ordered = mapping.mempool != nullptr;
  const std::uint64_t mapping_start = round_down(start, kGranularity);
  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return wide(reinterpret_cast<std::uint64_t>(mapping.context));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return narrow(is_on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return wide(address);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return wide(mapping.kind == host || mapping.kind == managed ? address : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return narrow(mapping.syncs_copies ? 1 : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return wide(mapping.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return narrow(mapping.kind == managed ? 1 : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return narrow(static_cast<std::uint64_t>(std::max(mapping.pages->device, 0)));
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return narrow(mapping.kind == plain && !is_ordered ? 1 : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return wide(range_around(state, start, mapping).address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return wide(range_around(state, start, mapping).bytes);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return narrow(1);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return wide(mapping.pages->exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return narrow(is_on_host || is_ordered || mapping.kind == managed ? 0 : 1);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return narrow(mapping.accessible() ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE : 0);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return wide(reinterpret_cast<std::uint64_t>(handle_of(state, mapping.mempool)));
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
      return wide(round_up(start + mapping.bytes, kGranularity) - mapping_start);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
      return wide(mapping_start);
    default:
      throw Refusal{CUDA_ERROR_INVALID_VALUE};
  }
}

/// What the plural call gives where there is no allocation.
PointerAttribute attribute_of_nothing(CUpointer_attribute which, std::uint64_t address) {
  switch (which) {
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return wide(address);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return narrow(static_cast<std::uint64_t>(CU_DEVICE_INVALID));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
    case CU_POINTER_ATTRIBUTE_MAPPED:
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return narrow(0);
    default:
      return wide(0);
  }
}

void write_attribute(void* target, PointerAttribute attribute) {
  require(target != nullptr);
  std::memcpy(target, &attribute.value, attribute.bytes);
}

}  // namespace
}  // namespace moorage::simulated

using namespace moorage::simulated;

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  return entry(__func__, [&](Driver& state) {
    const auto found = state.mapping_at(address);
    require(found != state.mappings.end());
    const auto attribute = attribute_of(state, found->first, found->second, which, address);
    require(which != CU_POINTER_ATTRIBUTE_HOST_POINTER || attribute.value != 0);
    write_attribute(value, attribute);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values,
                                CUdeviceptr address) {
  return entry(__func__, [&](Driver& state) {
    require(count > 0 && which != nullptr && values != nullptr);
    const auto found = state.mapping_at(address);
    for (unsigned at = 0; at < count; ++at) {
      write_attribute(values[at],
                      found == state.mappings.end()
                          ? attribute_of_nothing(which[at], address)
                          : attribute_of(state, found->first, found->second, which[at], address));
    }
  });
}

CUresult cuPointerSetAttribute(const void* value, CUpointer_attribute which, CUdeviceptr address) {
  return entry(__func__, [&](Driver& state) {
    const auto found = state.mapping_at(address);
    require(value != nullptr && which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS &&
            found != state.mappings.end());
    require(found->second.kind != Mapping::Kind::reserved, CUDA_ERROR_NOT_SUPPORTED);
    found->second.syncs_copies = *static_cast<const unsigned char*>(value) != 0;
  });
}

/// The flags are only kept: every simulated copy that may be synchronous is.
CUresult cuCtxSetFlags(unsigned flags) {
  return entry(__func__, [&](Driver& state) { state.current_context().flags = flags; });
}

CUresult cuCtxGetFlags(unsigned* flags) {
  return entry(__func__, [&](Driver& state) { out(flags) = state.current_context().flags; });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  return entry(__func__, [&](Driver& state) {
    if (base == nullptr && bytes == nullptr) return;
    (void)state.current_context();
    const auto found = state.mapping_at(address);
    require(found != state.mappings.end(), CUDA_ERROR_NOT_FOUND);
    const auto& [start, mapping] = *found;
    const bool is_host_page =
        mapping.kind == Mapping::Kind::reserved && mapping.pages->storage.label().on_host;
    if (base != nullptr) *base = is_host_page ? 0 : start;
    if (bytes != nullptr) *bytes = mapping.bytes;
  });
}

/// As on a machine whose kernel module has no dma-buf.
CUresult cuMemGetHandleForAddressRange(void*, CUdeviceptr, size_t, CUmemRangeHandleType,
                                       unsigned long long) {
  return entry(__func__, [](Driver&) { return CUDA_ERROR_NOT_SUPPORTED; });
}
