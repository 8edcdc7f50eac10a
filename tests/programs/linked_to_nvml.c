/* Prints the first GPU's total, free and used bytes, by each version of NVML's query. */
#include <nvml.h>
#include <stdio.h>

int main(void) {
  nvmlDevice_t device;
  nvmlMemory_t first;
  nvmlMemory_v2_t second = {.version = nvmlMemory_v2};
  if (nvmlInit() != NVML_SUCCESS || nvmlDeviceGetHandleByIndex(0, &device) != NVML_SUCCESS ||
      nvmlDeviceGetMemoryInfo(device, &first) != NVML_SUCCESS ||
      nvmlDeviceGetMemoryInfo_v2(device, &second) != NVML_SUCCESS) {
    return 1;
  }
  printf("%llu %llu %llu\n", first.total, first.free, first.used);
  printf("%llu %llu %llu\n", second.total, second.free, second.used + second.reserved);
  return 0;
}
