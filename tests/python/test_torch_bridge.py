"""The real PyTorch making and freeing tensors on the simulator, through a stand-in CUDA runtime."""

import subprocess
from pathlib import Path

import pytest
from moorage.adapters.bridge import cuda_includes

SOURCE = Path(__file__).resolve().parents[1] / "programs/stand_in_runtime.cpp"

PRELUDE = """
import ctypes, os
if os.environ["RANK"] != "0":
    raise SystemExit
ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
ctypes.CDLL(os.environ["RUNTIME"], ctypes.RTLD_GLOBAL)
import moorage, torch
MiB = 1 << 20
def empty(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=device)
def live(device=0):
    "In MiB, on which the pool and PyTorch must agree."
    counted = moorage.stats(device)["libraries"]["torch"]["live_bytes"]
    assert counted == torch.cuda.memory_allocated(device)
    return counted / MiB
"""


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    runtime = tmp_path_factory.mktemp("runtime") / "runtime.so"
    includes = [f"-I{folder}" for folder in cuda_includes()]
    subprocess.run(["c++", "-shared", "-fPIC", *includes, SOURCE, "-o", runtime], check=True)

    def run(code, gpus=1):
        """The words that rank 0 prints; the others only bring their GPUs into the job."""
        flags = ("--workers", gpus, "--visible", "all")
        done = cli.workers("dgx-1", PRELUDE + code, *flags, env={"RUNTIME": runtime})
        return done.stdout.replace("[0]", "").split()

    return run


def test_frees_are_counted_whichever_way_they_go(run):
    code = """
plain, shared, small = empty(64 * MiB), empty(32 * MiB), empty(1000)
shared.record_stream(torch.cuda.Stream())
del plain, small
print(live())
del shared
print(live(), torch.cuda.max_memory_allocated() // MiB)
stats = torch.cuda.memory_stats()
print(stats["requested_bytes.all.current"], stats["requested_bytes.small_pool.freed"])
"""
    assert run(code) == ["32.0", "0.0", "96", "0", "1000"]


def test_history_and_the_profiler_hear_of_frees(run):
    code = """
empty(MiB)
with torch.autograd.profiler.profile(profile_memory=True) as profile:
    empty(2 * MiB)
print(*[e.nbytes() // MiB for e in profile.kineto_results.events() if e.name() == "[memory]"])
torch.cuda.memory._record_memory_history(context=None)
empty(3 * MiB)
print(*[entry["action"] for entry in torch.cuda.memory._snapshot()["device_traces"][0]][:3])
"""
    assert run(code) == ["2", "-2", "alloc", "free_requested", "free_completed"]


def test_threads_keep_the_statistics_exact(run):
    code = """
from concurrent.futures import ThreadPoolExecutor
def churn(size):
    for _ in range(5000):
        empty(size)
with ThreadPoolExecutor(4) as threads:
    list(threads.map(churn, [1000, 9000, MiB, 3 * MiB]))
print(live(), torch.cuda.memory_stats()["allocation.all.freed"])
"""
    assert run(code) == ["0.0", "20000"]


def test_a_tensor_on_a_second_gpu_comes_from_that_gpus_pool(run):
    code = """
first, second = empty(8 * MiB), empty(32 * MiB, device=1)
print(live(0), live(1), second.device, torch.cuda.current_device())
second.record_stream(torch.cuda.Stream(0))
del second
torch.cuda.empty_cache()
print(live(0), live(1), moorage.stats(1)["held_bytes"])
try:
    empty(1 << 40, device=1)
except torch.OutOfMemoryError:
    print(*[torch.cuda.memory_stats(device)["num_ooms"] for device in (0, 1)])
"""
    expected = ["8.0", "32.0", "cuda:1", "0", "8.0", "0.0", "0", "0", "1"]
    assert run(code, gpus=2) == expected
