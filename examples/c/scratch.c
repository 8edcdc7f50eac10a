// A C program on the shared pool. It needs no CUDA toolkit.
#include <inttypes.h>
#include <moorage/moorage.h>
#include <stdio.h>
#include <stdlib.h>

static void check(moorage_status status) {
  if (status == MOORAGE_OK) return;
  fprintf(stderr, "%s\n", moorage_last_error());
  exit(1);
}

int main(void) {
  moorage_pool* pool = NULL;
  moorage_client* client = NULL;
  check(moorage_pool_get(0, &pool));
  check(moorage_client_get(pool, "scratch", &client));

  for (size_t mebibytes = 16; mebibytes <= 64; mebibytes *= 2) {
    void* block = NULL;
    check(moorage_allocate(client, mebibytes << 20, NULL, &block));  // On the default stream.
    check(moorage_free(block, NULL));
  }

  moorage_stats stats;
  check(moorage_pool_stats(pool, &stats, sizeof stats));
  printf("peak: %" PRIu64 " MiB, live: %" PRIu64 " MiB\n", stats.peak_bytes >> 20,
         stats.live_bytes >> 20);
  return 0;
}
