// Prints CUDA's devices in its own order, so that the launcher never has to start CUDA.

#include <cstdio>

#include "discover/cuda_order.hpp"
#include "driver/cuda.hpp"

int main() try {
  if (moorage::cuda().cuInit(0) != CUDA_SUCCESS) return 1;
  const auto devices = moorage::started_cuda_devices();
  if (!devices) return 1;
  for (const moorage::StartedDevice& device : *devices) std::puts(device.uuid.c_str());
  return 0;
} catch (...) {
  return 1;
}
