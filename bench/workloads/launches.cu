// Prints the host's time per kernel launch in nanoseconds: the median of many short bursts, each
// too short to fill the launch queue.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

__global__ void nothing() {}

int main() {
  constexpr int launches = 200;
  std::vector<double> bursts(500);
  for (double& nanoseconds : bursts) {
    const auto began = std::chrono::steady_clock::now();
    for (int launch = 0; launch < launches; ++launch) nothing<<<1, 1>>>();
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - began;
    nanoseconds = took.count() / launches;
    if (cudaDeviceSynchronize() != cudaSuccess || cudaGetLastError() != cudaSuccess) return 1;
  }
  std::sort(bursts.begin(), bursts.end());
  std::printf("%.1f\n", bursts[bursts.size() / 2]);
}
