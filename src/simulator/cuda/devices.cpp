// Initialisation, and questions about devices.

#include <cstdio>

#include "simulator/cuda/driver.hpp"

using namespace moorage::simulated;

namespace {

/// A primary context on an H100 under CUDA 13.
constexpr std::uint64_t kContextBytes = 520 << 20;

CUresult start(Driver& state) {
  watch_for_fork_and_exit();
  try {
    Hardware hardware = visible_hardware();
    state.numa_nodes = std::move(hardware.numa_nodes);
    for (DeviceModel& model : hardware.devices) {
      state.devices.push_back({.model = std::move(model), .context_cost = kContextBytes});
    }
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    return refusal.result;
  }
}

int attribute_of(const Driver& state, const DeviceModel& model, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return state.virtual_memory;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
      return model.pageable_access;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
      return model.host_page_tables;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
      return model.integrated;
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
      return model.numa_node;
    case CU_DEVICE_ATTRIBUTE_NUMA_ID:
      return -1;
    default:
      // Nothing else is modelled.
      require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
      return 0;
  }
}

void copy_text(const std::string& text, char* buffer, int capacity) {
  require(buffer != nullptr && capacity > 0);
  std::snprintf(buffer, static_cast<std::size_t>(capacity), "%s", text.c_str());
}

}  // namespace

CUresult cuInit(unsigned flags) {
  const auto body = [&](Driver& state) {
    require(flags == 0);
    if (!state.init_result) state.init_result = start(state);
    return *state.init_result;
  };
  return entry(__func__, body, false);
}

CUresult cuDriverGetVersion(int* version) {
  if (version == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *version = kDriverVersion;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return entry(__func__,
               [&](Driver& state) { out(count) = static_cast<int>(state.devices.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return entry(__func__, [&](Driver& state) {
    (void)state.device(ordinal);
    out(device) = ordinal;
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return entry(__func__, [&](Driver& state) { out(uuid) = state.device(device).model.uuid; });
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
  return entry(__func__, [&](Driver& state) {
    copy_text(state.device(device).model.name + " (simulated)", name, capacity);
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int capacity, CUdevice device) {
  return entry(__func__,
               [&](Driver& state) { copy_text(state.device(device).model.pci, text, capacity); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return entry(__func__, [&](Driver& state) {
    out(value) = attribute_of(state, state.device(device).model, attribute);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return entry(__func__,
               [&](Driver& state) { out(bytes) = state.device(device).model.memory_bytes; });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return entry(__func__, [&](Driver& state) { out(can) = state.are_peers(device, peer); });
}
