"""How libraries get onto the pool. The real ones are imported; only RMM runs on the simulator."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from moorage import _core
from moorage.adapters.bridge import HOME, cuda_includes

ONE = ("--workers", "1")
ROOT = Path(__file__).resolve().parents[2]
DRIVER_CALLS = """
import ctypes
calls = ctypes.CDLL("libcuda.so.1").moorage_sim_calls
calls.restype = ctypes.c_uint64
"""


def with_path(cli, folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), cli.environment().get("PYTHONPATH", "")])}


def test_a_worker_loads_nothing_until_it_imports_a_library(cli):
    code = "import sys; print(sorted({'moorage', 'torch', 'cupy', 'numpy'} & set(sys.modules)))"
    assert cli.workers("dgx-1", code, *ONE).stdout == "[]\n"


def test_the_users_sitecustomize_still_runs_and_is_the_one_imported(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); VALUE = 7\n")
    code = "import sitecustomize, sys; print(sitecustomize.VALUE, '_boot' in str(sys.path))"
    assert (
        cli.workers("dgx-1", code, *ONE, env=with_path(cli, tmp_path)).stdout == "mine\n7 False\n"
    )


@pytest.mark.parametrize(("share", "expected"), [("jax", True), ("torch,cupy", False)])
def test_only_named_libraries_are_attached_and_their_import_looks_ordinary(
    cli, tmp_path, share, expected
):
    (tmp_path / "jax.py").write_text("")
    code = """
import importlib.util, sys
assert importlib.util.find_spec("jax").loader.get_filename().endswith("jax.py")
assert "moorage.adapters.jax" not in sys.modules
import jax
print("moorage.adapters.jax" in sys.modules, type(jax.__loader__).__name__)
"""
    done = cli.workers("dgx-1", code, *ONE, "--share", share, env=with_path(cli, tmp_path))
    assert done.stdout == f"{expected} SourceFileLoader\n"


def test_a_fault_in_an_adapter_is_a_notice_and_not_a_failed_import(cli, tmp_path):
    (tmp_path / "cupy.py").write_text("")
    done = cli.workers("dgx-1", "import cupy; print('fine')", *ONE, env=with_path(cli, tmp_path))
    assert done.stdout == "fine\n"
    assert "moorage: cupy keeps its own memory: " in done.stderr


def test_the_real_libraries_attach_without_starting_cuda(cli):
    code = f"""{DRIVER_CALLS}
import torch, cupy, rmm
from numba import cuda
assert "/torch-" in open("/proc/self/maps").read()
manager = cuda.cudadrv.driver._memory_manager
print(type(cupy.get_default_memory_pool()).__module__, manager.__module__)
print(type(rmm.mr.get_per_device_resource(0)).__module__, calls(b"cuInit"))
"""
    done = cli.workers("dgx-1", code, *ONE)
    assert done.stdout.split() == [
        *(f"moorage.adapters.{n}" for n in ("cupy", "numba", "rmm_resources")),
        "0",
    ]
    assert "keeps its own" not in done.stderr and "through Python" not in done.stderr


def test_a_child_that_is_forked_after_cuda_started_may_import_the_libraries(cli):
    code = """
import ctypes, os
ctypes.CDLL("libcuda.so.1").cuInit(0)
if os.fork() == 0:
    import cupy, numba.cuda, rmm
    os._exit(0)
assert os.wait()[1] == 0
"""
    done = cli.on("dgx-1", "wrap", "--guard", "strict", "--", sys.executable, "-c", code)
    assert "moorage:" not in done.stderr


CUPY = """
import importlib, cupy, moorage
from cupy.cuda import ExternalStream, Stream
# CuPy's own copy of CUDA's runtime does not run on the simulator, so these answer for it.
device, stream = 0, Stream.null
cupy.cuda.runtime.getDevice = lambda: device
cupy.cuda.runtime.getDeviceCount = lambda: DEVICES
cupy.cuda.get_current_stream = lambda asked: stream if asked == device else None
importlib.import_module("moorage.adapters.cupy").attach()
allocate, pool = cupy.cuda.get_allocator(), cupy.get_default_memory_pool()
"""


@pytest.mark.parametrize(("devices", "per_thread"), [(1, 0), (2, 0), (1, 1)])
def test_cupys_allocator_follows_the_current_device_and_stream(cli, devices, per_thread):
    code = f"""DEVICES = {devices}{CUPY}
for device in range(DEVICES):
    for stream in Stream.null, Stream.ptds, ExternalStream(0), ExternalStream(1):
        pointer = allocate(1000)
        assert (pointer.device_id, pointer.mem.size) == (device, 1000)
        assert moorage.stats(device)["live_bytes"] == pool.used_bytes() == 1024
        print(pointer.mem._owner.stream, moorage.Buffer(1, stream=stream).stream)
"""
    done = cli.python("dgx-1", code, env={"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread})
    zero = "2 2\n" if per_thread else "0 0\n"
    assert done.stdout == f"{zero}2 2\n{zero}1 1\n" * devices


def test_cupys_pool_counts_as_free_only_what_cupy_has_freed(cli):
    code = f"""DEVICES = 1{CUPY}
MiB = 1 << 20
def figures():
    assert pool.total_bytes() == pool.used_bytes() + pool.free_bytes()
    return pool.used_bytes(), pool.free_bytes(), pool.n_free_blocks()
neighbour = moorage.Buffer(1000)
moorage.Buffer(512 * MiB)
assert figures() == (0, 0, 0)
tiny, nothing, large = allocate(32), allocate(0), [allocate(128 * MiB), allocate(64 * MiB)]
del large
assert figures() == (512, 192 * MiB, 2)
pool.free_all_blocks()
assert figures() == (512, 0, 0)
del tiny
assert figures() == (0, 512, 1)
pool.free_all_blocks()
assert figures() == (0, 0, 0)

del neighbour
allocate(128 * MiB)
moorage.trim()
assert figures() == (0, 0, 0)
"""
    cli.python("dgx-1", code)


def test_cupys_cache_is_not_also_free(cli):
    code = f"""DEVICES = 1{CUPY}
MiB = 1 << 20
def taken():
    return at_first - moorage._core.memory_info(0)[0]
at_first = moorage._core.memory_info(0)[0]
kept = allocate(128 * MiB)
allocate(512 * MiB)
assert taken() == pool.total_bytes() == 640 * MiB
theirs = moorage.Buffer(384 * MiB)
assert taken() == pool.total_bytes() + 384 * MiB == 640 * MiB
del theirs
assert taken() == pool.total_bytes() == 256 * MiB
pool.free_all_blocks()
assert taken() == pool.total_bytes() == 128 * MiB
"""
    cli.python("dgx-1", code)


def test_cupys_hooks_see_the_pool(cli):
    code = f"""DEVICES = 1{CUPY}
import io
from cupy.cuda import memory_hooks
pool.get_limit = lambda: 0  # The real one would start CUDA's runtime.
log, profile = io.StringIO(), memory_hooks.LineProfileHook()
with memory_hooks.DebugPrintHook(log), profile:
    for _ in range(2):
        pointer = cupy.cuda.get_allocator()(1000)
        assert pool.used_bytes() == pointer.mem.size == 1024
        del pointer
assert pool.used_bytes() == 0
assert (profile._root.used_bytes, profile._root.acquired_bytes) == (2048, 1024)
print(*[line.split('"')[3] for line in log.getvalue().splitlines()])
"""
    assert cli.python("dgx-1", code).stdout == "alloc malloc free malloc free\n"


@pytest.mark.parametrize(
    "choice",
    ["os.environ['CUPY_GPU_MEMORY_LIMIT'] = '4096'", "allocate(1); pool.see_allocations()"],
)
def test_cupys_limit_holds_though_it_comes_after_the_import(cli, choice):
    code = f"""DEVICES = 1{CUPY}
import os
pool.get_limit = lambda: 4096  # The real one would start CUDA's runtime.
{choice}
kept = allocate(4096)
try:
    allocate(1)
except cupy.cuda.memory.OutOfMemoryError as error:
    print(error)
"""
    assert "limit set to: 4,096 bytes" in cli.python("dgx-1", code).stdout


def test_a_late_attach_leaves_the_allocators_that_the_program_chose(cli):
    code = """
import cupy, moorage, rmm
from numba import cuda
from rmm.allocators.numba import RMMNumbaManager
cupy.cuda.set_allocator(cupy.cuda.malloc_managed)
cuda.set_memory_manager(RMMNumbaManager)
rmm.mr.set_per_device_resource(0, managed := rmm.mr.ManagedMemoryResource())
moorage.attach()
assert cupy.cuda.get_allocator() is cupy.cuda.malloc_managed
assert cuda.cudadrv.driver._memory_manager is RMMNumbaManager
assert rmm.mr.get_per_device_resource(0) is managed
"""
    cli.python("dgx-1", code)


NUMBA = """
import moorage, types
from numba import cuda
# The real device needs more of a driver than the simulator has.
new_context = lambda: cuda.cudadrv.driver.Context(types.SimpleNamespace(id=0), None)
"""


def test_numbas_manager_may_be_named_after_the_import(cli):
    code = f"""{NUMBA}
cuda.config.CUDA_MEMORY_MANAGER = "rmm.allocators.numba"
print(type(new_context().memory_manager).__name__)
"""
    done = cli.workers("dgx-1", code, *ONE)
    assert done.stdout == "RMMNumbaManager\n" and "numba keeps its own memory" in done.stderr


def test_numba_frees_nothing_while_cleanup_is_deferred(cli):
    code = f"""{NUMBA}
context = new_context()
with context.defer_cleanup():
    with context.defer_cleanup():
        context.memalloc(1024)
    print(moorage.stats()["live_bytes"])
print(moorage.stats()["live_bytes"])
"""
    assert cli.workers("dgx-1", code, *ONE).stdout == "1024\n0\n"


PER_THREAD_SOURCE = """
#include <moorage/thrust.hpp>
// Each way to allocate on stream 0.
extern "C" void ENTRY(void** blocks) {
  const moorage::resource resource;
  moorage_allocate(resource.client(), 512, nullptr, &blocks[0]);
  blocks[1] = resource.allocate(cuda::stream_ref{cudaStream_t{}}, 512);
  blocks[2] = moorage::thrust_allocator<char>{}.allocate(512).get();
}
"""
STREAM_OF = """
import ctypes, moorage, pathlib
api = ctypes.CDLL(str(pathlib.Path(moorage.__file__).parent / "lib/libmoorage.so"))
def stream_of(address):
    block = (ctypes.c_uint64 * 6)()  # moorage_block, as far as its stream.
    assert api.moorage_block_get(ctypes.c_void_p(address), block, ctypes.c_size_t(48)) == 0
    return block[5]
"""


def test_stream_0_follows_how_each_file_of_a_cpp_program_was_built(cli, tmp_path):
    cccl = Path(importlib.util.find_spec("librmm").origin).parent / "include/rapids"
    includes = [f"-I{folder}" for folder in (HOME / "include", cccl, *cuda_includes())]
    (tmp_path / "legacy.cpp").write_text("#define ENTRY legacy" + PER_THREAD_SOURCE)
    (tmp_path / "own.cpp").write_text(
        "#define CUDA_API_PER_THREAD_DEFAULT_STREAM\n#define ENTRY own" + PER_THREAD_SOURCE
    )
    # Unoptimised, so that nothing is inlined and the linker must choose between the versions.
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *includes, "legacy.cpp", "own.cpp"]
    command += ["-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP", HOME / "lib/libmoorage.so"]
    subprocess.run([*command, "-o", "both.so"], cwd=tmp_path, check=True)
    code = f"""{STREAM_OF}
both, blocks = ctypes.CDLL({str(tmp_path / "both.so")!r}), (ctypes.c_void_p * 3)()
for entry in both.legacy, both.own:
    entry(blocks)
    print(*map(stream_of, blocks))
"""
    assert cli.python("dgx-1", code).stdout == "0 0 0\n2 2 2\n"


@pytest.mark.parametrize("compiler", [None, "false"])
@pytest.mark.parametrize("per_thread", ["0", "1"])
def test_rmms_stream_0_is_any_stream_once_a_library_uses_per_thread_ones(
    cli, tmp_path, compiler, per_thread
):
    code = f"""{STREAM_OF}
import os, rmm
os.environ["NUMBA_CUDA_PER_THREAD_DEFAULT_STREAM"] = "{per_thread}"
resource = rmm.mr.get_per_device_resource(0)  # In this mode it stands in for a pool.
for stream in rmm.pylibrmm.stream.DEFAULT_STREAM, rmm.pylibrmm.stream.PER_THREAD_DEFAULT_STREAM:
    pointer = resource.allocate(1000, stream)
    print(stream_of(pointer))
    resource.deallocate(pointer, 1000, stream)
assert moorage.stats()["live_bytes"] == 0
"""
    env = {"CXX": compiler, "MOORAGE_CACHE_DIR": tmp_path} if compiler else None
    zero = _core.ANY_STREAM if per_thread == "1" else 0
    flags = (*ONE, "--guard", "off", "--memory", "overflow")
    assert cli.workers("dgx-1", code, *flags, env=env).stdout == f"{zero}\n2\n"


def test_eight_workers_build_the_bridge_once(cli, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\necho run >> "{tmp_path}/runs"\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    env = {"CXX": compiler, "MOORAGE_CACHE_DIR": tmp_path / "cache"}
    done = cli.on(
        "dgx-1", "run", "--", sys.executable, "-m", "moorage.adapters.torch_bridge", env=env
    )
    assert done.stdout.count("built: ") == 8
    assert (tmp_path / "runs").read_text() == "run\n"


def test_without_a_bridge_torchs_cache_is_emptied_when_others_run_short(cli, tmp_path):
    # A stand-in for torch whose "cache" is a buffer of the pool itself.
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__, cuda = '2.11.0', '13.0'\n")
    (tmp_path / "torch/cuda.py").write_text(
        "cache = []\nempty_cache = cache.clear\n_lazy_call = id\n"
    )
    (tmp_path / "torch/__init__.py").write_text("from . import cuda, version\n")
    code = """
import moorage, torch
torch.cuda.cache.append(moorage.Buffer(48 << 20))
print(moorage.Buffer(48 << 20).nbytes, torch.cuda.cache)
"""
    env = with_path(cli, tmp_path) | {
        "CXX": "no-such-compiler",
        "MOORAGE_CACHE_DIR": tmp_path / "cache",
    }
    done = cli.workers("dgx-1", code, *ONE, "--pool-limit", "64MiB", env=env)
    assert done.stdout == f"{48 << 20} []\n"
    assert done.stderr.count("on top of the pool: no C++ compiler (no-such-compiler)") == 1


def test_a_bridge_is_not_loaded_from_a_folder_that_others_can_write(cli, tmp_path):
    tmp_path.chmod(0o777)
    command = [sys.executable, "-m", "moorage.adapters.torch_bridge"]
    env = cli.environment({"MOORAGE_CACHE_DIR": tmp_path})
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "others cannot write" in done.stdout


@pytest.mark.parametrize("compiler", [None, "false"])
def test_rmm_allocates_from_the_pool(cli, tmp_path, compiler):
    code = """
import moorage, rmm
resource = rmm.mr.get_per_device_resource(0)
pointer = resource.allocate(1000)
print(moorage.stats()["libraries"]["rmm"]["live_bytes"])
try:
    resource.allocate(1 << 40)
except MemoryError as error:
    print("rmm 1.00 KiB" in str(error))
resource.deallocate(pointer, 1000)
print(moorage.stats()["live_bytes"])
"""
    env = {"CXX": compiler, "MOORAGE_CACHE_DIR": tmp_path} if compiler else None
    done = cli.workers("dgx-1", code, *ONE, "--guard", "off", env=env)
    assert done.stdout.split() == ["1024", "True", "0"]
    assert ("through Python" in done.stderr) == bool(compiler)


CPP_THREAD = """
#include <rmm/mr/per_device_resource.hpp>
#include <thread>
extern "C" void allocate_on_a_thread() {
  std::thread{[] {
    static_cast<void>(rmm::mr::get_per_device_resource_ref(rmm::cuda_device_id{0})
                          .allocate(cuda::stream_ref{cudaStream_t{}}, 512, 256));
  }}.join();
}
"""


def test_a_cpp_thread_allocates_through_rmm_while_python_holds_the_gil(cli, tmp_path):
    (tmp_path / "thread.cpp").write_text(CPP_THREAD)
    code = f"""
import dataclasses, pathlib, moorage, rmm
from moorage.adapters.rmm import bridge
source = pathlib.Path({str(tmp_path / "thread.cpp")!r})
# PyDLL, which `load` gives, keeps the GIL during the call.
flags = ["-fvisibility=default", "-O0"]
dataclasses.replace(bridge(), source=source, flags=flags).load().allocate_on_a_thread()
print(moorage.stats()["libraries"]["rmm"]["live_bytes"])
"""
    done = cli.workers("dgx-1", code, *ONE, env={"MOORAGE_CACHE_DIR": tmp_path / "cache"})
    assert done.stdout == "512\n"


def test_system_memory_sets_cupy_and_numpy_up_to_share(cli):
    code = """
import os, cupy, numpy
arrays = [numpy.zeros(size, "u1") for size in range(1, 40)]
arrays[0].resize(5000, refcheck=False)
faults = {array.ctypes.data % 256 + array.sum() for array in arrays}
print(os.environ["CUPY_ENABLE_UMP"], faults == {0})
"""
    assert cli.workers("azure-nd-h100-v5", code, *ONE, "--memory", "auto").stdout == "1 True\n"


def test_the_demo(cli):
    command = [sys.executable, ROOT / "examples/demo.py"]
    lines = cli("simulate", "dgx-1", "--", *command).stdout.splitlines()
    result = "loader 600 MiB, then trainer 600 MiB at the same address; the pool holds 600 MiB"
    assert sum(line.endswith(result) for line in lines) == 8
    assert "simulated" in lines[0]
