"""Runtimes and drivers of the newest CUDA, and of one that the table does not know yet."""

import re

import pytest
from guard_support import GUARD, SIMULATED_DRIVER, Workshop
from newest_cuda import ROOT, newest_cuda

# A driver before the simulated one. It logs its look-ups, and has functions from the future.
FUTURE = r"""
    #include <dlfcn.h>
    #include <stdio.h>
    #include <string.h>
    #define NEXT(name) ((int (*)())dlsym(RTLD_NEXT, #name))
    int cuMemTeleport(long to, long from, long bytes) {
      return NEXT(cuMemcpyAsync)(to, from, bytes, 0L);
    }
    int cuMemcpyAsync_v9(long to, long from, long bytes) { return cuMemTeleport(to, from, bytes); }
    int cuMemFree_v9(long address) { return NEXT(cuMemFree_v2)(address); }
    int cuCtxCreate_v9(void** made) { return NEXT(cuCtxCreate_v2)(made, 0, 0); }
    int cuStreamStartCapture(void* stream) { return NEXT(cuStreamBeginCapture_v2)(stream, 0); }
    int cuStreamEndCapture_v9(void* stream, void* out) {
      return NEXT(cuStreamEndCapture)(stream, out);
    }
    #define NEW(plain, function) if (!strcmp(name, #plain)) return *found = function, 0
    int cuGetProcAddress_v2(char* name, void** found, int version, long flags, int* status) {
      fprintf(stderr, "asked for %s %d\n", name, version);
      if (version >= 12000) NEW(cuGetProcAddress, cuGetProcAddress_v2);
      if (version >= 14000) {
        NEW(cuMemTeleport, cuMemTeleport);
        NEW(cuMemcpyAsync, cuMemcpyAsync_v9);
        NEW(cuMemFree, cuMemFree_v9);
        NEW(cuCtxCreate, cuCtxCreate_v9);
        NEW(cuStreamStartCapture, cuStreamStartCapture);
        NEW(cuStreamEndCapture, cuStreamEndCapture_v9);
        NEXT(cuDriverGetVersion)(&version);
      }
      return NEXT(cuGetProcAddress_v2)(name, found, version, flags, status);
    }
"""


@pytest.fixture
def shop(cli, tmp_path):
    return Workshop(cli, tmp_path)


@pytest.fixture
def start(gpu, shop):
    """Starts a tenant on that driver."""
    # Both have one name, so this one names the other by its path.
    path = shop.compile("path.so", "", f"-Wl,-soname,{SIMULATED_DRIVER}")
    flags = ["-Wl,-Bsymbolic,--no-as-needed,-soname,libcuda.so.1", path]
    future = shop.compile("libcuda.so.1", FUTURE, *flags)

    def start(*flags):
        one = gpu.start(*flags, env={"LD_PRELOAD": future})
        one(f"exec(open('{ROOT}/tests/programs/newer_cuda.py').read(), globals())")
        return one

    return start


def pages_and_sleeps(gpu, one):
    one("[take(40) for _ in range(8)], touch(), check()")  # The GPU has 256 MiB.
    assert one.stat("host_bytes") > 0
    assert "asleep" in gpu.command("sleep", one.pid).stdout
    assert one("on_gpu()") == 0
    one("check()")


@pytest.mark.parametrize("memory", ["overflow", "paged"])
def test_the_real_runtimes_look_ups_leave_paging_and_sleep_working(gpu, start, memory):
    one = start("--memory", memory)
    one(f"start_real_runtime('{newest_cuda('lib/libcudart.so.13')}')")
    asked = set(re.findall(r"asked for (\w+)", one.stderr()))
    assert {"cuMemcpyWithAttributesAsync", "cuGraphAddNode", "cuSubgridCreate"} <= asked
    table = (ROOT / "src/driver/table/entry_points.def").read_text()
    assert asked <= set(re.findall(r"ROW\((\w+),", table))
    pages_and_sleeps(gpu, one)


def test_so_do_those_of_the_real_bindings_whose_new_copy_wakes_a_sleeper(gpu, start):
    one = start("--memory", "paged")
    assert one("start_real_bindings()") == 13050
    assert "asked for cuMemcpyWithAttributesAsync" in one.stderr()
    assert one("copy_with(bindings_copy, take(4))")
    pages_and_sleeps(gpu, one)


@pytest.mark.parametrize("copy", ["copy_3d", "fabric_copy"])
def test_the_other_new_copies_wake_it_too(start, copy):
    assert start()(f"copy_with({copy}, take(4))")


@pytest.mark.parametrize(
    "function",
    ["look_up('cuMemTeleport', 14000)", "look_up('cuMemcpyAsync', 14000)", "driver.cuMemTeleport"],
)
def test_an_unknown_function_is_a_launch(gpu, start, function):
    one = start("--memory", "paged")
    one("look_up('cuCtxCreate', 14000) and look_up('cuStreamStartCapture', 14000) and None")
    assert one(f"copy_with({function}, take(4))")
    pages_and_sleeps(gpu, one)


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_so_is_one_that_a_library_is_linked_to(shop, start, binding):
    code = "int copy(long to, long from, long bytes) { return cuMemTeleport(to, from, bytes); }"
    library = shop.compile("libnew.so", code, shop.folder / "libcuda.so.1", f"-Wl,-z,{binding}")
    assert start()(f"copy_with(ctypes.CDLL('{library}', os.RTLD_LAZY).copy, take(4))")


@pytest.mark.parametrize(
    "begin",
    [
        "look_up('cuStreamStartCapture', 14000)(stream)",
        "look_up('cuStreamBeginRecaptureToGraph', 13030)(stream, 0, graph, None, None)",
    ],
)
def test_a_new_kind_of_capture_survives_a_trim(gpu, start, begin):
    one = start()
    one("take(4), (stream := new_stream()), call('cuStreamBeginCapture_v2', stream, 0)")
    one("touch(stream), call('cuStreamEndCapture', stream, byref(graph := c_void_p())), cache(64)")
    assert one(begin) == 0
    one("touch(stream)")
    gpu.command("trim", one.pid)
    assert one("look_up('cuStreamEndCapture', 14000)(stream, byref(graph))") == 0
    assert one("moorage.sleep(), on_gpu(), driver.moorage_sim_violations()")[1:] == [0, 0]


def test_an_unknown_way_to_make_a_context_ends_paging_once_it_is_used(start):
    one = start()
    one("take(4), (create := look_up('cuCtxCreate', 14000)) and moorage.sleep()")
    assert one("create(byref(c_void_p())), on_gpu() > 0") == [0, True]
    one.fails("moorage.sleep()")
    one("call('cuCtxSetCurrent', context), check()")


def test_a_refusal_of_the_pools_memory_names_the_remedy(start):
    one = start()
    assert one("look_up('cuMemFree', 14000)(c_uint64(take(4)))") == 1
    assert "upgrade moorage, or use --share none" in one.stderr()


def test_a_pool_refuses_a_guard_of_another_build(shop):
    other = shop.compile("libother.so", 'const char* moorage_guard_link[1] = {"0.0.1+other"};')
    program = shop.python("import moorage\nmoorage.Buffer(1 << 20).free()")
    for preload, is_refused in (other, True), (GUARD, False):
        done = shop.cli("simulate", "dgx-1", "env", f"LD_PRELOAD={preload}", *program)
        assert (f"({preload}) of build" in done.stderr) == is_refused
