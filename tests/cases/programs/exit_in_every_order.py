"""A program uses the GPU from a thread-local destructor, from exit handlers that it registered at
four moments, and from an ELF destructor, while another thread allocates for ever. It ends by
returning, or with its last thread. Wrapped, it may be asleep or paging as it ends.

Right: each call gives what it gives alone, the error of a driver that has shut down included, and
buffered output is written.
"""

from common import C_PREAMBLE, ON_GPU, check, expect

PROGRAM = r"""
#include <string.h>
int cuMemsetD8Async(Address, int, size_t, void*), cuMemcpyDtoH_v2(void*, Address, size_t);
int cuMemAllocAsync(Address*, size_t, void*), cuMemFreeAsync(Address, void*);
int cuPointerGetAttribute(void*, int, Address), cuIpcGetMemHandle(void*, Address);
enum { RANGE_SIZE = 12, BLOCKS = 8 };
static Address blocks[BLOCKS];

static void work(int status, void* when) {
  static int turn;
  Address fresh = 0, *old = &blocks[turn++];
  unsigned char byte = 0, handle[64];
  size_t size = 0;
  printf("%s: %d", (char*)when, cuCtxSetCurrent(context));
  printf(" %d", cuMemcpyDtoH_v2(&byte, *old, 1));
  printf(" %d", cuPointerGetAttribute(&size, RANGE_SIZE, *old));
  printf(" %d", cuMemFree_v2(*old));
  printf(" %d", cuMemAlloc_v2(old, 64 * MiB));
  printf(" %d", cuIpcGetMemHandle(handle, *old));
  printf(" %d", cuMemFree_v2(*old));
  printf(" %d", cuMemAllocAsync(&fresh, MiB, NULL));
  printf(" %d", cuMemFreeAsync(fresh, NULL));
  printf(", byte %d of %zu\n", byte, size);
}
static void thread_ends(void* when) { work(0, when); }
__attribute__((destructor)) static void unload(void) { work(0, "unloading"); }

static void* churn(void* unused) {
  Address block;
  cuCtxSetCurrent(context);
  while (cuMemAlloc_v2(&block, MiB) == 0 && cuMemFree_v2(block) == 0) usleep(100);
  return unused;
}

static void* last(void* main_thread) {
  pthread_key_t key;
  pthread_key_create(&key, thread_ends);
  pthread_setspecific(key, "a thread's destructor");
  if (main_thread) pthread_join((pthread_t)main_thread, NULL);
  return NULL;
}

int main(int count, char** words) {
  pthread_t thread;
  on_exit(work, "before cuInit");
  CHECK(cuInit(0));
  on_exit(work, "before the context");
  start_cuda();
  on_exit(work, "before the first block");
  for (int i = 0; i < BLOCKS; ++i) {
    CHECK(cuMemAlloc_v2(&blocks[i], 64 * MiB));
    CHECK(cuMemsetD8Async(blocks[i], 10 + i, 64, NULL));
  }
  on_exit(work, "after it");
  printf("%d\n", getpid());
  fflush(stdout);
  getchar();
  if (strcmp(words[1], "pthread_exit") == 0) {
    pthread_create(&thread, NULL, last, (void*)pthread_self());
    pthread_exit(NULL);
  }
  pthread_create(&thread, NULL, last, NULL);
  pthread_join(thread, NULL);
  if (strcmp(words[1], "busy") == 0) pthread_create(&thread, NULL, churn, NULL);
}
"""
PAGING = ["--memory", "overflow", "--pool-limit", "256MiB"]
RUNS = [("return", [], False), ("return", [], True), ("return", PAGING, False)]
if not ON_GPU:  # The driver's own threads keep a process alive, and it may crash a busy thread.
    RUNS += [("pthread_exit", [], False), ("pthread_exit", PAGING, True), ("busy", [], False)]

outputs = {}


def scenario(machine):
    program = machine.compile("program", C_PREAMBLE + PROGRAM)
    for ending, options, sleeps in RUNS:
        running = machine.start(program, ending, wrap=options)
        pid = running.hear()
        if sleeps and machine.wrapped:
            machine.moorage("sleep", pid).finish()
        running.tell()
        status, output, errors = running.wait()
        expect(
            status == 0 and len(output.splitlines()) == 6, f"{ending}: {status} {output}{errors}"
        )
        expect("before cuInit: 4 4 4" in output, f"the driver did not shut down:\n{output}")
        alone = outputs.setdefault(ending, output)
        expect(output == alone, f"{ending} {options}:\n{output}alone:\n{alone}")
    return "all calls during exit gave the same"


check(scenario)
