"""With no compiler, PyTorch and RMM still get every memory feature, and the job one notice."""

import subprocess
import sys

import pytest
from torch_support import starter

NOTICE = (
    "moorage: PyTorch and RMM keep their own allocators, on top of the pool: no C++ compiler "
    "(no-such-compiler) was found; install g++ or set CXX. Limits, sleep, turns and paging still "
    "apply.\n"
)


@pytest.fixture
def env(tmp_path):
    return {
        "CXX": "no-such-compiler",
        "MOORAGE_CACHE_DIR": tmp_path / "cache",
        "MOORAGE_STATE_DIR": tmp_path / "state",
    }


@pytest.fixture(scope="module")
def start(cli, tmp_path_factory):
    return starter(cli, tmp_path_factory.mktemp("runtime"))


@pytest.mark.parametrize("launcher", [["run", "--workers", "2"], ["wrap"]])
def test_the_job_hears_once_and_cudf_pandas_finds_a_pool(cli, tmp_path, env, launcher):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__, cuda = '2.11.0', '13.0'\n")
    (tmp_path / "torch/cuda.py").write_text("empty_cache = _lazy_call = id\n")
    (tmp_path / "torch/__init__.py").write_text("from . import cuda, version\n")
    code = """
import torch, rmm
resource = rmm.mr.get_per_device_resource(0)
assert isinstance(resource, rmm.mr.PoolMemoryResource)
assert type(resource.upstream_mr) is rmm.mr.CudaMemoryResource
"""
    words = [*launcher, "--memory", "paged", "--", sys.executable, "-c", code]
    said = cli.on("dgx-1", *words, env=env, cwd=tmp_path).stderr
    (line,) = [line for line in said.splitlines(True) if "simulated" not in line]
    assert line.endswith(NOTICE)


@pytest.mark.parametrize("memory", ["overflow", "paged"])
def test_pytorch_outgrows_its_limit_and_sleeps(start, env, memory):
    code = """
kept = [full(24 * MiB, value) for value in range(4)]
stats = moorage.stats()
assert stats["libraries"]["torch"]["live_bytes"] == sum(stats["lines"].values()) == 96 * MiB
assert stats["peak_held_bytes"] <= 64 * MiB
moorage.sleep()
assert driver.moorage_sim_device_bytes(0) == 0
assert [values(one[-4096:]) for one in kept] == [[0], [1], [2], [3]]
"""
    assert NOTICE in start(code, "--pool-limit=64MiB", "--memory", memory, "--lines", **env).stderr


# RMM 26.10 calls cudaMalloc from the first of these files, and 25.12 from the second.
@pytest.mark.parametrize("file", ["librmm.so.0", "_memory_resource.abi3.so"])
def test_rmm_outgrows_its_limit_and_sleeps(cli, tmp_path, env, file):
    # It stands in for that file, whose own copy of CUDA's runtime does not run on the simulator.
    source = """
int cuMemAlloc_v2(void*, unsigned long);
void* take(void) { void* address = 0; cuMemAlloc_v2(&address, 24 << 20); return address; }
"""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / file]
    subprocess.run(command, input=source, text=True, check=True)
    code = f"""
import ctypes, moorage, rmm
driver, context = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL), ctypes.c_void_p()
driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxSetCurrent(context)
take = ctypes.CDLL({str(tmp_path / file)!r}).take
take.restype, one, found = ctypes.c_void_p, ctypes.c_size_t(1), ctypes.c_ubyte()
blocks = [ctypes.c_void_p(take()) for _ in range(4)]
for value, block in enumerate(blocks):
    assert driver.cuMemsetD8Async(block, value + 1, one, None) == 0
stats = moorage.stats()
assert stats["libraries"]["rmm"]["live_bytes"] == 96 << 20 and stats["peak_held_bytes"] <= 64 << 20
moorage.sleep()
assert driver.moorage_sim_device_bytes(0) == 0
for block in blocks:
    print(driver.cuMemcpyDtoH_v2(ctypes.byref(found), block, one) or found.value)
"""
    done = cli.workers(
        "dgx-1", code, "--workers=1", "--pool-limit=64MiB", "--memory=paged", env=env
    )
    assert done.stdout.split() == ["1", "2", "3", "4"] and NOTICE in done.stderr
