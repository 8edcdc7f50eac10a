"""Threads allocate, free and end streams and contexts with a cancellation pending and a timer's
signal arriving all the time. Then a signal handler forks, or calls exit, wherever the thread is.

Right: no call fails or changes errno, a thread stops only at its own cancellation point, and the
process ends with the handler's status.
"""

from common import C_PREAMBLE, check, expect

PROGRAM = r"""
#include <errno.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
int cuMemAllocAsync(Address*, size_t, void*), cuMemFreeAsync(Address, void*);
int cuStreamCreate(void**, unsigned), cuStreamDestroy_v2(void*), cuMemGetInfo_v2(size_t*, size_t*);
int cuCtxCreate_v2(void**, unsigned, int), cuCtxDestroy_v2(void*);
int cuIpcGetMemHandle(void*, Address);
int cuDevicePrimaryCtxRelease_v2(int), cuDevicePrimaryCtxReset_v2(int);
#define KEEPS_ERRNO(call) do { errno = EDOM; CHECK(call); CHECK(errno != EDOM); } while (0)
static int rounds;

static void use_gpu(void) {
  Address block;
  size_t room, total;
  void* stream;
  char handle[64];
  CHECK(cuStreamCreate(&stream, 0));
  KEEPS_ERRNO(cuMemAllocAsync(&block, 100 * MiB, stream));
  KEEPS_ERRNO(cuMemFreeAsync(block, stream));
  KEEPS_ERRNO(cuStreamDestroy_v2(stream));
  KEEPS_ERRNO(cuMemGetInfo_v2(&room, &total));
  KEEPS_ERRNO(cuMemAlloc_v2(&block, 2 * total) != 2);
  KEEPS_ERRNO(cuMemAlloc_v2(&block, 10 * MiB));
  CHECK(cuIpcGetMemHandle(handle, block));
  KEEPS_ERRNO(cuMemFree_v2(block));
}

static void* cancelled(void* unused) {
  void* own;
  pthread_cancel(pthread_self());
  CHECK(cuCtxCreate_v2(&own, 0, 0));
  use_gpu();
  CHECK(cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(cuCtxDestroy_v2(own));
  CHECK(cuCtxSetCurrent(context));
  use_gpu();
  CHECK(rounds % 2 ? cuDevicePrimaryCtxReset_v2(0) : 0);
  CHECK(cuDevicePrimaryCtxRelease_v2(0));
  ++rounds;
  pthread_testcancel();
  return unused;
}

static void ignores(int number) {}
static void exits(int number) { exit(7); }
static void forks(int number) {
  int status = 0;
  const pid_t child = fork();
  if (child == 0) _exit(7);
  waitpid(child, &status, 0);
  _exit(WEXITSTATUS(status));
}

static void after(int microseconds, int again, void (*handler)(int)) {
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, again}, {0, microseconds}}, NULL);
}

/* The C library's own fork and exit may hang in a handler that has interrupted malloc. So the
   signal is raised at the chosen one of the thread's calls to pthread_mutex_unlock. */
static __thread int countdown;
int pthread_mutex_unlock(pthread_mutex_t* mutex) {
  static int (*real)(pthread_mutex_t*);
  void* dlsym(void*, const char*);
  if (!real) real = dlsym((void*)-1, "pthread_mutex_unlock");
  if (countdown > 0 && --countdown == 0) raise(SIGALRM);
  return real(mutex);
}

int main(int count, char** words) {
  CHECK(cuInit(0));
  if (strcmp(words[1], "cancel") == 0) {
    sigset_t alarms;
    sigemptyset(&alarms);
    sigaddset(&alarms, SIGALRM);
    after(500, 500, ignores);
    for (int round = 0; round < 4; ++round) {
      pthread_t thread;
      void* ending;
      pthread_create(&thread, NULL, cancelled, NULL);
      pthread_sigmask(SIG_BLOCK, &alarms, NULL);
      pthread_join(thread, &ending);
      pthread_sigmask(SIG_UNBLOCK, &alarms, NULL);
      CHECK(ending != PTHREAD_CANCELED || rounds != round + 1);
    }
    return 7;
  }
  start_cuda();
  after(0, 0, strcmp(words[1], "fork") == 0 ? forks : exits);
  countdown = atoi(words[2]);
  for (int round = 0; round < 1000; ++round) use_gpu();
  raise(SIGALRM);
}
"""


def scenario(machine):
    program = machine.compile("program", C_PREAMBLE + PROGRAM, "-rdynamic", "-ldl")
    logged = ["--log-allocations", "--log-dir", machine.folder / "logs"]
    runs = [("cancel", 0, options) for options in ([], logged)]
    for at, moment in enumerate((3, 10, 25, 60, 110, 170, 260, 400, 650, 1000)):
        runs += [(how, moment, logged * (at % 2)) for how in ("exit", "fork")]
    started = [machine.start(program, how, moment, wrap=options) for how, moment, options in runs]
    for run, running in zip(runs, started, strict=True):
        status, output, errors = running.wait()
        expect(status == 7, f"{run} ended with {status}: {output}{errors}")
    return "all ended as they should"


check(scenario)
