// Prints, as JSON, the host's time in nanoseconds for each kind of allocation with its free, and
// for a kernel launch. Each is the median of many short bursts.
//
// Launches differ by several percent from one process to the next. So they are compared within this
// one: through the entry point that the program is given, and through the driver's own.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

__global__ void nothing(void* /*block*/) {}

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(result));
  std::exit(1);
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// A burst is too short to fill the launch queue.
template <typename Call>
double burst(int calls, Call call) {
  const auto began = std::chrono::steady_clock::now();
  for (int count = 0; count < calls; ++count) call();
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - began;
  check(cudaDeviceSynchronize());
  check(cudaGetLastError());
  return took.count() / calls;
}

template <typename Call>
double nanoseconds(int bursts, int calls, Call call) {
  std::vector<double> times(bursts);
  for (double& time : times) time = burst(calls, call);
  return median(times);
}

using Launch = decltype(&cuLaunchKernel);

/// The same machine code times both entry points.
[[gnu::noinline]] double launches(Launch launch, CUfunction kernel, void* block) {
  void* arguments[] = {&block};
  return burst(50, [&] {
    check(
        static_cast<cudaError_t>(launch(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr)));
  });
}

void compare_launches() {
  // The guard replaces dlsym. The C library's own gives what the guard would hide.
  const auto plain_dlsym =
      reinterpret_cast<decltype(&dlsym)>(dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym"));
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto given = reinterpret_cast<Launch>(dlsym(driver, "cuLaunchKernel"));
  const auto own = reinterpret_cast<Launch>(plain_dlsym(driver, "cuLaunchKernel"));

  void* block = nullptr;
  CUfunction kernel = nullptr;
  check(cudaMalloc(&block, 4096));
  check(cudaGetFuncBySymbol(&kernel, reinterpret_cast<const void*>(&nothing)));
  std::vector<double> times;
  std::vector<double> ratios;
  for (int round = 0; round < 1000; ++round) {
    // Each goes first and last in turn, so that drift falls on both.
    const Launch outer = round % 2 == 0 ? given : own;
    const Launch inner = round % 2 == 0 ? own : given;
    double outside = launches(outer, kernel, block);
    const double inside = launches(inner, kernel, block) + launches(inner, kernel, block);
    outside += launches(outer, kernel, block);
    times.push_back((round % 2 == 0 ? outside : inside) / 2);
    ratios.push_back(round % 2 == 0 ? outside / inside : inside / outside);
  }
  check(cudaFree(block));
  std::printf(R"("launch": %.1f, "launch_ratio": %.5f, "is_guarded": %d, )", median(times),
              median(ratios), given != own);
}

double plain(std::size_t bytes) {
  return nanoseconds(31, 50, [bytes] {
    void* block = nullptr;
    check(cudaMalloc(&block, bytes));
    check(cudaFree(block));
  });
}

double in_order(std::size_t bytes, cudaStream_t stream) {
  return nanoseconds(31, 1000, [=] {
    void* block = nullptr;
    check(cudaMallocAsync(&block, bytes, stream));
    check(cudaFreeAsync(block, stream));
  });
}

}  // namespace

int main() {
  constexpr std::size_t small = 4 << 10;
  constexpr std::size_t large = 64 << 20;
  std::printf("{");
  compare_launches();
  std::printf(R"("plain_small": %.1f, )", plain(small));
  std::printf(R"("plain_large": %.1f, )", plain(large));

  // The driver's pool is at its fastest when it keeps what is freed.
  cudaMemPool_t mempool = nullptr;
  unsigned long long keep = ~0ULL;
  cudaStream_t stream = nullptr;
  check(cudaDeviceGetDefaultMemPool(&mempool, 0));
  check(cudaMemPoolSetAttribute(mempool, cudaMemPoolAttrReleaseThreshold, &keep));
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  std::printf(R"("ordered_small": %.1f, )", in_order(small, stream));
  std::printf(R"("ordered_large": %.1f})"
              "\n",
              in_order(large, stream));
}
