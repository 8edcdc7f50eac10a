"""The guard as a guest in other people's processes: every route to the driver, and no harm."""

import json
import os
import subprocess
import sys

import pytest
from guard_support import DGX_UUIDS, GUARD, SIMULATED_DRIVER, Workshop, kinds, place

# More interpreters to read stacks from, separated by colons.
PYTHONS = [sys.executable, *filter(None, os.environ.get("GUARD_TEST_PYTHONS", "").split(":"))]


@pytest.fixture
def shop(cli, tmp_path):
    return Workshop(cli, tmp_path)


def devices_seen(report):
    return [context["uuid"] for process in report["processes"] for context in process["contexts"]]


def preloaded(shop, *command, preloads=(GUARD,)):
    environment = shop.cli.environment(shop.env | {"LD_PRELOAD": ":".join(map(str, preloads))})
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


EVERY_ROUTE = """
    #include <dlfcn.h>
    typedef int (*Function)();
    static Function get;
    static Function by_version(const char* name, int version, long flags) {
      Function found;
      get(name, &found, version, flags, (void*)0);
      return found;
    }
    int open_contexts() {
      void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
      int failed = cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0);
      failed |= ((Function)dlsym(driver, "cuCtxCreate_v2"))(&context, 0, 1);
      failed |= ((Function)dlsym(RTLD_DEFAULT, "cuCtxCreate_v4"))(&context, 0L, 0, 2);
      get = dlsym(driver, "cuGetProcAddress");
      failed |= by_version("cuCtxCreate", 11030, 0)(&context, 0, 3);
      get = by_version("cuGetProcAddress", 12000, 0);
      failed |= by_version("cuCtxCreate", 12000, 0)(&context, 0L, 0, 0, 4);
      failed |= by_version("cuCtxCreate", 13000, 1)(&context, 0L, 0, 5);
      get = dlsym(driver, "cuGetProcAddress_v2");
      return failed | by_version("cuDevicePrimaryCtxRetain", 7000, 2)(&context, 6);
    }
"""


def test_a_program_is_seen_on_every_route(shop):
    main = EVERY_ROUTE + "int main() { return open_contexts(); }"
    report = shop.doctor([shop.compile("linked", main, SIMULATED_DRIVER)])
    assert devices_seen(report) == DGX_UUIDS[:7]
    assert report["processes"][0]["started"]["library"] == "linked"


def test_so_is_a_library_whose_driver_is_private_to_it(shop):
    library = shop.compile("libroutes.so", EVERY_ROUTE, SIMULATED_DRIVER)
    program = shop.python(f"import ctypes\nassert ctypes.CDLL('{library}').open_contexts() == 0")
    report = shop.doctor(program)
    assert devices_seen(report) == DGX_UUIDS[:7]
    site = report["processes"][0]["contexts"][6]["site"]
    assert (site["library"], place(site)) == ("libroutes.so", ("main.py", 2))


def test_it_needs_only_the_c_library(shop):
    listing = subprocess.run(["ldd", GUARD], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in listing
    assert not any(name in listing for name in ["stdc++", "libgcc", "libfmt", "libcuda"])


def test_it_is_inert_without_cuda(shop):
    program = shop.python("""
        import ctypes, os
        print(hasattr(ctypes.CDLL(None), "cuInit"), "libcuda" in open("/proc/self/maps").read())
        print(len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")))
    """)
    assert preloaded(shop, *program) == preloaded(shop, *program, preloads=())
    assert not shop.state.exists()


def test_the_exec_family_passes_its_arguments_on(shop):
    program = shop.compile(
        "execs",
        """
        #include <unistd.h>
        int main() {
          char* variables[] = {"WORD=three", 0};
          if (!fork()) execl("/bin/echo", "echo", "one", "1", (char*)0);
          wait(0);
          if (!fork()) execlp("echo", "echo", "two", (char*)0);
          wait(0);
          execle("/bin/sh", "sh", "-c", "echo $WORD", (char*)0, variables);
        }
        """,
    )
    assert preloaded(shop, program) == "one 1\ntwo\nthree\n"


def test_a_program_built_with_address_sanitizer_runs(shop):
    program = shop.compile("sanitized", 'int main() { puts("ran"); }', "-fsanitize=address")
    assert preloaded(shop, program) == "ran\n"


@pytest.mark.parametrize("guard_first", [True, False])
def test_other_preloads_keep_their_place_in_the_chain(shop, guard_first):
    other = shop.compile(
        "libother.so",
        """
        #include <dlfcn.h>
        int cuDevicePrimaryCtxRetain(void** context, int device) {
          puts("retain");
          return ((int (*)())dlsym(RTLD_NEXT, "cuDevicePrimaryCtxRetain"))(context, device);
        }
        int getpagesize() { return ((int (*)())dlsym(RTLD_NEXT, "getpagesize"))() + 1; }
        """,
    )
    main = """
        int main() {
          void* context;
          return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 2) || getpagesize() % 2 == 0;
        }
    """
    program = shop.compile("linked", main, SIMULATED_DRIVER)
    order = f"{GUARD}:{other}" if guard_first else f"{other}:{GUARD}"
    done = shop.moorage("doctor", "--", "env", f"LD_PRELOAD={order}", program)
    assert done.stdout == "retain\n"
    assert DGX_UUIDS[2] in done.stderr


def test_another_wrapper_of_dlsym_is_still_called(shop):
    other = shop.compile(
        "libother.so",
        """
        #include <dlfcn.h>
        #include <string.h>
        static int answer() { return 42; }
        void* dlsym(void* handle, const char* name) {
          void* (*real)() = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
          if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
          return strcmp(name, "answer") == 0 ? answer : real(handle, name);
        }
        """,
    )
    program = shop.python("import ctypes, eager\nassert ctypes.CDLL(None).answer() == 42")
    assert devices_seen(shop.doctor(program, env={"LD_PRELOAD": other})) == DGX_UUIDS[:1]


def test_it_never_waits_for_the_gil(shop):
    library = shop.compile(
        "libthreads.so",
        """
        #include <pthread.h>
        #include <semaphore.h>
        static sem_t gil_is_held, done;
        static void* open_context(void* device) {
          void* context;
          cuInit(0);
          cuDevicePrimaryCtxRetain(&context, (int)(long)device);
        }
        __attribute__((constructor)) void start() {
          sem_init(&gil_is_held, 0, 0);
          sem_init(&done, 0, 0);
        }
        void on_native_thread() {
          pthread_t thread;
          pthread_create(&thread, 0, open_context, 0);
          pthread_join(thread, 0);
        }
        volatile int is_waiting;
        void open_when_told() {
          is_waiting = 1;
          sem_wait(&gil_is_held);
          open_context((void*)1);
          sem_post(&done);
        }
        void tell_and_wait() { sem_post(&gil_is_held); sem_wait(&done); }
        """,
        SIMULATED_DRIVER,
        "-pthread",
    )
    program = shop.python(f"""
        import ctypes, threading
        holding, releasing = ctypes.PyDLL("{library}"), ctypes.CDLL("{library}")
        holding.on_native_thread()
        def work():
            releasing.open_when_told()
        threading.Thread(target=work).start()
        while not ctypes.c_int.in_dll(holding, "is_waiting"):
            pass
        holding.tell_and_wait()
    """)
    contexts = shop.doctor(program)["processes"][0]["contexts"]
    assert [place(context["site"]) for context in contexts] == [("main.py", 3), ("main.py", 5)]


@pytest.mark.parametrize("python", PYTHONS)
def test_the_stack_is_the_one_that_python_reports(shop, python):
    for depth in range(30):
        shop.write(f"site-packages/level{depth}.py", "\n" * depth + f"import level{depth + 1}")
    shop.write(
        "site-packages/level30.py",
        "import ctypes, gpu, json, sys, traceback\n"
        "def record():\n"
        "    frames = [[f.filename, f.lineno, f.name] for f in traceback.extract_stack()[:-1]]\n"
        "    json.dump([f for f in frames if 'importlib' not in f[0]], open(sys.argv[1], 'w'))\n"
        "def générateur():\n"
        "    for _ in range(1):\n" + "        x = 1\n" * 300 + "\n" * 5000 + "        yield (\n"
        "            record(), gpu.driver.cuInit(0)\n"
        "        )\n"
        "class Thing:\n"
        "    value = sorted([1], key=lambda _: next(générateur()))\n",
    )
    script = shop.write("main.py", "# The outermost frame.\nimport level0")
    site = shop.doctor([python, script, shop.folder / "stack"])["processes"][0]["started"]
    expected = json.loads((shop.folder / "stack").read_text())
    assert [list(frame.values()) for frame in site["stack"]] == expected
    assert (place(site), len(site["imports"])) == (("main.py", 2), 32)


def test_a_forked_childs_exit_handlers_are_not_its_use_of_cuda(shop):
    main = """
        #include <stdlib.h>
        static void tear_down() { void* context; cuCtxGetCurrent(&context); }
        int main(int count, char** words) {
          cuInit(0);
          atexit(tear_down);
          if (fork()) wait(0); else if (count > 1) tear_down();
        }
    """
    program = shop.compile("forks", main, SIMULATED_DRIVER)
    assert kinds(shop.doctor([program])) == []
    assert kinds(shop.doctor([program, "use"], status=1)) == ["use_after_fork"]
