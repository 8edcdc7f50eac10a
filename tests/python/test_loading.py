"""Programs that load libraries beside forks, threads and calls to the driver."""

import pytest
from guard_support import GUARD, SIMULATED_DRIVER, Workshop


@pytest.fixture
def shop(cli, tmp_path):
    return Workshop(cli, tmp_path)


HEADERS = """
    #include <dlfcn.h>
    #include <pthread.h>
    #include <semaphore.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <unistd.h>
"""
CUDA = """
    void* context;
    void start() {
      alarm(30);
      if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) abort();
    }
    void* use() {
      long block;
      char byte;
      if (cuCtxSetCurrent(context) || cuMemAlloc_v2(&block, 100L) ||
          cuMemsetD8Async(block, 7, 100L, 0L) || cuMemcpyDtoH_v2(&byte, block, 1L) ||
          cuMemFree_v2(block)) abort();
      printf("%d", byte);
    }
"""


def with_cuda(shop, main, *flags):
    return shop.compile("program", HEADERS + CUDA + main, SIMULATED_DRIVER, "-rdynamic", *flags)


def test_a_child_loads_a_library_although_its_parent_was_looking_a_symbol_up(shop):
    main = """
        void* look(void* library) { for (;;) dlsym(library, "puts"); }
        int main(int count, char** paths) {
          pthread_t thread;
          pthread_create(&thread, 0, look, dlopen("libc.so.6", RTLD_NOW));
          for (int round = 0, status; round < 100; ++round) {
            if (fork() == 0) {
              alarm(30);
              _exit(!dlopen(paths[1], RTLD_NOW));
            }
            if (wait(&status) < 0 || status != 0) return 1;
          }
        }
    """
    program = shop.compile("forks", HEADERS + main, "-pthread")
    shop.moorage("wrap", program, shop.compile("plug_in.so", "int unused;"))


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_a_constructor_waits_for_a_thread_that_allocates(shop, binding):
    code = """
        void* use();
        __attribute__((constructor)) static void load() {
          pthread_t thread;
          pthread_create(&thread, 0, use, 0);
          pthread_join(thread, 0);
        }
    """
    main = "int main(int count, char** paths) { start(); dlopen(paths[1], RTLD_NOW); }"
    program = with_cuda(shop, main, f"-Wl,-z,{binding}")
    assert shop.moorage("wrap", program, shop.compile("plug_in.so", HEADERS + code)).stdout == "7"


@pytest.mark.parametrize("has_pool", [False, True], ids=["pool not loaded", "pool loaded"])
def test_a_constructor_waits_for_the_thread_that_opens_the_first_context(shop, has_pool):
    code = """
        static void* work() { start(); use(); }
        __attribute__((constructor)) static void load() {
          pthread_t thread;
          pthread_create(&thread, 0, work, 0);
          pthread_join(thread, 0);
        }
    """
    main = """
        int main(int count, char** paths) {
          long block;
          for (int at = 1; at < count; ++at) if (!dlopen(paths[at], RTLD_NOW)) abort();
          use();
          printf(" %d", cuMemAlloc_v2(&block, 1L << 30));
        }
    """
    libraries = [GUARD.with_name("libmoorage.so")] * has_pool
    libraries.append(shop.compile("plug_in.so", HEADERS + code))
    done = shop.moorage("wrap", "--pool-limit", "64MiB", with_cuda(shop, main), *libraries)
    assert done.stdout == "77 2"  # The pool has taken over from the driver.


def test_a_constructor_allocates_beside_the_programs_first_allocation(shop):
    code = """
        extern sem_t is_loading;
        __attribute__((constructor)) static void load() {
          sem_post(&is_loading);
          usleep(100000);
          use();
        }
    """
    main = """
        sem_t is_loading;
        void* load(void* path) { dlopen(path, RTLD_NOW); }
        int main(int count, char** paths) {
          pthread_t thread;
          start();
          sem_init(&is_loading, 0, 0);
          pthread_create(&thread, 0, load, paths[1]);
          sem_wait(&is_loading);
          use();
          pthread_join(thread, 0);
        }
    """
    plug_in = shop.compile("plug_in.so", HEADERS + code)
    assert shop.moorage("wrap", with_cuda(shop, main), plug_in).stdout == "77"


@pytest.mark.parametrize("binding", ["RTLD_LAZY", "RTLD_NOW"])
def test_a_library_that_binds_deeply_looks_up_a_function_to_free_a_block(shop, binding):
    code = """
        int release(long block) {
          return ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemFree_v2"))(block);
        }
    """
    main = """
        int main(int count, char** paths) {
          long block;
          start();
          int (*release)() = dlsym(dlopen(paths[1], BINDING | RTLD_DEEPBIND), "release");
          return cuMemAlloc_v2(&block, 100L) || release(block);
        }
    """
    program = with_cuda(shop, main, f"-DBINDING={binding}")
    shop.moorage("wrap", program, shop.compile("deep.so", HEADERS + code))


def test_thread_sanitizer_reports_no_race_in_the_pool(shop):
    program = with_cuda(shop, "int main() { start(); use(); }", "-fsanitize=thread")
    if shop.cli("simulate", "dgx-1", program, env=shop.env, status=None).returncode != 0:
        pytest.skip("ThreadSanitizer does not work on this kernel")
    assert shop.moorage("wrap", program).stdout == "7"
