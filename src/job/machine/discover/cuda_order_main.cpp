// Prints CUDA's devices in its own order, so that the launcher never has to start CUDA. A line has
// the UUID, PCI address, bytes of memory, addressing mode and name, with tabs between.

#include <fmt/core.h>

#include <array>
#include <cstdlib>

#include "driver/table/cuda.hpp"
#include "job/machine/discover/cuda_order.hpp"

namespace moorage {
namespace {

void print_device(CUdevice device, const std::string& uuid) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    cuda().cuDeviceGetAttribute(&value, which, device);
    return static_cast<unsigned>(value);
  };
  std::array<char, 32> address{};
  cuda().cuDeviceGetPCIBusId(address.data(), address.size() - 1, device);
  Addressing addressing = Addressing::none;
  if (attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0) {
    addressing = attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0
                     ? Addressing::ats
                     : Addressing::hmm;
  }
  // An integrated GPU has no memory of its own.
  std::size_t bytes = 0;
  if (attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) == 0) cuda().cuDeviceTotalMem(&bytes, device);
  std::array<char, 256> name{};
  cuda().cuDeviceGetName(name.data(), name.size() - 1, device);
  fmt::print("{}\t{}\t{}\t{}\t{}\n", uuid, address.data(), bytes > 0 ? std::to_string(bytes) : "",
             name_of(addressing), name.data());
}

}  // namespace
}  // namespace moorage

int main() try {
  unsetenv("MOORAGE_GPU_SIZE");  // An outer job's guard would show that in place of the real size.
  if (moorage::cuda().cuInit(0) != CUDA_SUCCESS) return 1;
  const auto devices = moorage::started_cuda_devices();
  if (!devices) return 1;
  CUdevice device = 0;
  for (int ordinal = 0; const moorage::StartedDevice& started : *devices) {
    if (moorage::cuda().cuDeviceGet(&device, ordinal++) != CUDA_SUCCESS) return 1;
    moorage::print_device(device, started.uuid);
  }
  return 0;
} catch (...) {
  return 1;
}
