#include "runtime/native/mapped_pointer.hpp"

#include <algorithm>
#include <cstring>

#include "memory/program/program_memory.hpp"
#include "runtime/native/page_sharing.hpp"

namespace moorage::native {

std::optional<MappedPointer> MappedPointer::at(CUdeviceptr address) {
  std::optional<program::Mapping> mapping = program::program_memory().mapping_at(address);
  if (!mapping || mapping->allocation->client == nullptr) return std::nullopt;
  return MappedPointer{address, std::move(*mapping)};
}

CUresult MappedPointer::get_range(CUdeviceptr* base, std::size_t* bytes) const {
  const auto held = hold_still();
  const CUresult result = cuda().cuMemGetAddressRange(base, bytes, address_);
  if (result != CUDA_SUCCESS || !mapping_.allocation->has_moved) return result;
  if (base != nullptr) *base = mapping_.extent.start;
  if (bytes != nullptr) *bytes = mapping_.extent.size();
  return result;
}

void MappedPointer::pin_if_asked_for_tokens(std::span<const CUpointer_attribute> which) const {
  if (std::ranges::count(which, CU_POINTER_ATTRIBUTE_P2P_TOKENS) > 0) {
    pin_mappings(mapping_.extent, nullptr);
  }
}

/// `value` has the driver's answer.
void MappedPointer::correct(void* value, CUpointer_attribute which) const {
  const program::Allocation& allocation = *mapping_.allocation;
  const auto put = [value](auto right) { std::memcpy(value, &right, sizeof right); };
  if (which == CU_POINTER_ATTRIBUTE_BUFFER_ID || which == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID) {
    std::uint64_t id = 0;
    std::memcpy(&id, value, sizeof id);
    put(program::program_memory().keep_identifier(address_, which, id));
  }
  if (!allocation.has_moved) return;
  switch (which) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put(unsigned{CU_MEMORYTYPE_DEVICE});
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(allocation.ordinal());
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return put(std::uint64_t{allocation.properties.requestedHandleTypes});
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      // A registration brings it home, into the pool's kind of memory.
      return put(allocation.client->pool->device().abilities().pages_reach_network ? 1U : 0U);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
      return put(mapping_.extent.start);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
      return put(mapping_.extent.size());
    default:
      return;
  }
}

CUresult MappedPointer::get_attribute(void* value, CUpointer_attribute which) const {
  pin_if_asked_for_tokens({&which, 1});
  const auto held = hold_still();
  const CUresult result = cuda().cuPointerGetAttribute(value, which, address_);
  if (result == CUDA_SUCCESS) correct(value, which);
  return result;
}

CUresult MappedPointer::get_attributes(unsigned count, CUpointer_attribute* which,
                                       void** values) const {
  pin_if_asked_for_tokens({which, count});
  const auto held = hold_still();
  const CUresult result = cuda().cuPointerGetAttributes(count, which, values, address_);
  for (unsigned at = 0; at < count && result == CUDA_SUCCESS; ++at) correct(values[at], which[at]);
  return result;
}

CUresult MappedPointer::set_attribute(const void* value, CUpointer_attribute which) const {
  // Drivers have refused this for mapped memory. One that accepts it would forget it in a move.
  const auto held = hold_still();
  const CUresult result = cuda().cuPointerSetAttribute(value, which, address_);
  if (result == CUDA_SUCCESS) program::program_memory().share(*mapping_.allocation);
  return result;
}

CUresult MappedPointer::get_access(unsigned long long* flags, const CUmemLocation* location) const {
  const auto held = hold_still();
  return cuda().cuMemGetAccess(flags, location, address_);
}

}  // namespace moorage::native
