"""Discovery and visibility against the real driver."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

# Prints cuInit's result, then the UUID of each device.
ASK_CUDA = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
print(cuda.cuInit(0))
cuda.cuDeviceGetCount(ctypes.byref(count))
for ordinal in range(count.value):
    assert cuda.cuDeviceGetUuid_v2(raw, ordinal) == 0
    print(uuid.UUID(bytes=raw.raw))
"""


def run(*command, status=0, **variables):
    env = os.environ | variables
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=240)
    assert status in (None, done.returncode), f"{command}\n{done.stdout}\n{done.stderr}"
    return done


@pytest.fixture(scope="module")
def first():
    return json.loads(run("moorage", "plan", "--json").stdout)["workers"][0]


def test_the_visibility_parser_agrees_with_the_driver(first):
    uuid = first["device"]["uuid"]
    values = [
        "0",
        " 0",
        "0 ",
        "+0",
        "00",
        "0x",
        "0,",
        "0,1",
        "0,x",
        "0,,0",
        uuid,
        uuid.upper(),
        uuid[:8],
        f"{uuid},0",
        f"0,{uuid}",
        "",
        "-1",
        "1,0",
        ",0",
        "all",
        "none",
        '"0"',
        "GPU-",
        uuid.lower(),
        uuid[4:],
        "0,0",
        f"{uuid},{uuid}",
    ]

    def driver(value):
        return run(sys.executable, "-S", "-c", ASK_CUDA, CUDA_VISIBLE_DEVICES=value).stdout.split()

    def parser(value):
        done = run("moorage", "plan", "--json", status=None, CUDA_VISIBLE_DEVICES=value)
        if done.returncode == 2 and "leaves no GPU" in done.stderr:
            return ["101" if "twice" in done.stderr else "100"]
        assert done.returncode == 0, done.stderr
        return ["0", *(w["device"]["uuid"][4:] for w in json.loads(done.stdout)["workers"])]

    with ThreadPoolExecutor(4) as pool:
        answers = zip(values, pool.map(driver, values), pool.map(parser, values), strict=True)
        disagreements = [answer for answer in answers if answer[1] != answer[2]]
    assert not disagreements, f"(value, driver, moorage): {disagreements}"


def test_a_worker_has_the_planned_gpu_and_cpus(first):
    code = ASK_CUDA + "import os; print(len(os.sched_getaffinity(0)))"
    done = run("moorage", "run", "--workers", "1", "--", sys.executable, "-c", code)
    ranges = [[int(end) for end in part.split("-")] for part in first["cpus"].split(",")]
    cpus = sum(ends[-1] - ends[0] + 1 for ends in ranges)
    assert done.stdout.split() == ["0", first["device"]["uuid"][4:], str(cpus)], done.stderr
    assert first["device"]["memory_bytes"] > 2**30
    assert "simulated" not in done.stderr


def test_the_throwaway_process_lists_cudas_devices(first):
    import moorage

    listing = run(Path(moorage.__file__).parent / "libexec/cuda-order").stdout.split()
    assert first["device"]["uuid"][4:] in listing


def test_attach_neither_starts_cuda_nor_minds_it_on_the_same_gpu(first):
    code = """
import ctypes, moorage
cuda = ctypes.CDLL("libcuda.so.1")
{before}
print(moorage.attach()["uuid"], cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
"""
    for before, result in [("", "3"), ("cuda.cuInit(0)", "0")]:  # 3 is "not initialised".
        done = run(sys.executable, "-c", code.format(before=before))
        assert done.stdout.split() == [first["device"]["uuid"], result], done.stderr


def test_a_torchrun_script_runs_unchanged_over_nccl():
    script = Path(__file__).parents[1] / "programs/all_reduce.py"
    command = ["moorage", "run", "--workers", "1", "--", sys.executable, script, "nccl"]
    # Jobs that other tests start at the same moment could take the default port too.
    done = run(*command, NCCL_SOCKET_IFNAME="lo", MASTER_PORT="29611")
    assert "rank 0 of 1: sum 1" in done.stdout, done.stderr
