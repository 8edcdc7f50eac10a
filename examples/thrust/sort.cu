// Thrust's vectors and scratch memory, and a CCCL resource, on the shared pool.
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <cstdio>
#include <moorage/thrust.hpp>

static_assert(cuda::mr::resource_with<moorage::resource, cuda::mr::device_accessible>);

int main() {
  const moorage::resource pool{"sort"};
  {
    const moorage::thrust_allocator<int> numbers{pool};
    moorage::thrust_allocator<char> scratch{pool};
    thrust::device_vector<int, moorage::thrust_allocator<int>> keys(1 << 24, numbers);
    thrust::sequence(keys.rbegin(), keys.rend());
    thrust::sort(thrust::cuda::par(scratch), keys.begin(), keys.end());
    std::printf("sorted: %s\n", thrust::is_sorted(keys.begin(), keys.end()) ? "yes" : "no");
  }

  moorage_pool* shared = nullptr;
  moorage_stats stats;
  if (moorage_pool_get(0, &shared) != MOORAGE_OK ||
      moorage_pool_stats(shared, &stats, sizeof stats) != MOORAGE_OK) {
    std::fprintf(stderr, "%s\n", moorage_last_error());
    return 1;
  }
  std::printf("peak: %lu MiB, live: %lu MiB\n", stats.peak_bytes >> 20, stats.live_bytes >> 20);
}
