// A CUDA program that knows nothing of moorage: holds_blocks MIB [GPU_MIB]
//
// It fills that many MiB, and compares every byte at the start and for each line of its input. With
// GPU_MIB it makes the simulated GPU that large. It declares its own calls, and so needs no
// toolkit.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuMemAlloc_v2(uint64_t* address, size_t bytes);
int cuMemcpyHtoD_v2(uint64_t to, const void* from, size_t bytes);
int cuMemcpyDtoH_v2(void* to, uint64_t from, size_t bytes);
int moorage_sim_set_capacity(int device, uint64_t bytes);

enum { kBlockMib = 4, kWords = (kBlockMib << 20) / 8, kMostBlocks = 256 };

static uint64_t blocks[kMostBlocks];
static uint64_t expected[kWords];
static uint64_t found[kWords];

static void require(int result, const char* what) {
  if (result == 0) return;
  fprintf(stderr, "%s gave %d\n", what, result);
  exit(1);
}

static void expect(int block) {
  for (uint64_t word = 0; word < kWords; ++word) expected[word] = word << 8 | (uint64_t)block;
}

int main(int count, char** words) {
  const int wanted = count > 1 ? atoi(words[1]) / kBlockMib : 0;
  require(wanted < 1 || wanted > kMostBlocks, "reading MIB");
  void* context = NULL;
  require(cuInit(0), "cuInit");
  if (count > 2) require(moorage_sim_set_capacity(0, (uint64_t)atoi(words[2]) << 20), "GPU_MIB");
  require(cuDevicePrimaryCtxRetain(&context, 0), "cuDevicePrimaryCtxRetain");
  require(cuCtxSetCurrent(context), "cuCtxSetCurrent");
  for (int block = 0; block < wanted; ++block) {
    expect(block);
    require(cuMemAlloc_v2(&blocks[block], sizeof expected), "cuMemAlloc");
    require(cuMemcpyHtoD_v2(blocks[block], expected, sizeof expected), "cuMemcpyHtoD");
  }
  char line[16];
  do {
    for (int block = 0; block < wanted; ++block) {
      expect(block);
      require(cuMemcpyDtoH_v2(found, blocks[block], sizeof found), "cuMemcpyDtoH");
      require(memcmp(found, expected, sizeof found), "comparing");
    }
    printf("%d MiB are right\n", wanted * kBlockMib);
    fflush(stdout);
  } while (fgets(line, sizeof line, stdin) != NULL);
  return 0;
}
