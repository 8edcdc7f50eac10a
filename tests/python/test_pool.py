"""The pool as a worker's Python code sees it."""

import json
import sys

import pytest

ONE = ("--workers", "1")
MiB = 1 << 20


def test_figures_are_per_library_and_reading_them_starts_nothing(cli):
    code = """
import json, moorage
print(json.dumps(moorage.stats()))
kept = moorage.Buffer(3 << 20, library="one")
moorage.Buffer(5 << 20, library="two")
moorage.trim()
print(json.dumps(moorage.stats()))
"""
    done = cli.workers("dgx-1", code, *ONE, "--pool-limit", "1GiB")
    before, after = map(json.loads, done.stdout.splitlines())
    assert (before["held_bytes"], before["limit_bytes"], before["libraries"]) == (0, 1 << 30, {})
    assert (after["live_bytes"], after["peak_bytes"], after["held_bytes"]) == (
        3 * MiB,
        8 * MiB,
        4 * MiB,
    )
    assert after["libraries"]["two"] == {"live_bytes": 0, "peak_bytes": 5 * MiB, "allocations": 1}


def test_a_pool_of_a_half_is_half_of_the_workers_own_card(cli):
    code = "import moorage; moorage.Buffer(1); print(moorage.stats()['held_bytes'])"
    done = cli.workers("workstation-mixed", code, "--devices", "1", "--pool-size", "0.5")
    assert int(done.stdout) == 12 << 30


def test_the_size_is_taken_only_on_the_own_gpu_and_not_by_an_idle_child(cli):
    code = """
import subprocess, sys, moorage
buffers = [moorage.Buffer(1), moorage.Buffer(1, device=1)]
print([moorage.stats(device)["held_bytes"] >> 20 for device in (0, 1)], flush=True)
subprocess.run([sys.executable, "-c", "import moorage; print(moorage.stats()['held_bytes'])"])
"""
    flags = ("--visible", "all", "--pool-size", "64MiB", "--pool-limit", "1GiB", "--guard", "off")
    done = cli.workers("dgx-1", code, "--workers", 2, *flags)
    assert [line for line in done.stdout.splitlines() if "[0]" in line] == ["[0] [64, 2]", "[0] 0"]


def test_growth_leaves_a_context_current_as_cuda_malloc_does_but_never_changes_the_device(cli):
    code = """
import ctypes, threading, moorage
driver, kept = ctypes.CDLL("libcuda.so.1"), []

def allocate(device, selected):
    context, current = ctypes.c_void_p(), ctypes.c_int(-1)
    if selected is not None:
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), selected)
        driver.cuCtxSetCurrent(context)
    kept.append(moorage.Buffer(64 << 20, device=device))
    driver.cuCtxGetDevice(ctypes.byref(current))
    print(current.value)

for arguments in (0, None), (0, None), (1, None), (0, 1):
    thread = threading.Thread(target=allocate, args=arguments)
    thread.start()
    thread.join()
"""
    assert cli.python("dgx-1", code).stdout.split() == ["0", "0", "-1", "1"]


def test_settings_are_fixed_only_by_the_first_allocation(cli):
    code = """
import moorage
moorage.stats(), moorage.trim()
moorage.attach(2, pool_limit="1GiB")
print(moorage.stats()["limit_bytes"] >> 30)
moorage.attach(pool_limit="2GiB")
moorage.Buffer(2 << 30)
moorage.attach(pool_limit="3GiB")
print(moorage.stats()["limit_bytes"] >> 30)
"""
    done = cli.python("dgx-1", code)
    assert done.stdout.split() == ["1", "2"]
    assert done.stderr.count("keeps its settings") == 1


ASKS_WHAT_IS_FREE = """
import ctypes, moorage
driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxSetCurrent(context)
def free():
    figures = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuMemGetInfo_v2(*map(ctypes.byref, figures)) == 0
    return figures[0].value
moorage.stats()
before = free()
"""
THEN_LIMITS = 'moorage.attach(pool_limit="64MiB"); print(moorage.stats()["limit_bytes"])'


def test_a_worker_may_choose_its_limit_after_asking_what_is_free(cli):
    done = cli.workers("wsl2", ASKS_WHAT_IS_FREE + THEN_LIMITS)
    assert int(done.stdout) == 64 << 20 and "keeps its settings" not in done.stderr


def test_a_wrapped_program_is_told_that_it_is_too_late_for_that(cli):
    done = cli.on("wsl2", "wrap", "--", sys.executable, "-c", ASKS_WHAT_IS_FREE + THEN_LIMITS)
    assert done.stdout == "None\n" and "moorage.set_limit" in done.stderr


@pytest.mark.parametrize("limit", ["100%", "5001MiB"])
@pytest.mark.parametrize("memory", ["device", "plain", "overflow", "managed"])
def test_the_free_figure_is_the_same_before_the_pool_starts(cli, memory, limit):
    code = ASKS_WHAT_IS_FREE + "moorage.Buffer(1).free(); moorage.trim(); print(before - free())"
    assert cli.workers("wsl2", code, "--memory", memory, "--pool-limit", limit).stdout == "0\n"


def test_a_size_that_does_not_fit_names_its_option(cli):
    code = "import moorage; moorage.Buffer(1)"
    done = cli.workers("dgx-1", code, *ONE, "--pool-size", "100%", status=1)
    assert "Lower --pool-size." in done.stderr


def test_running_out_gives_the_cause_and_the_remedy_first(cli):
    code = """
import moorage
kept = moorage.Buffer(768 << 20, library="loader")
try:
    moorage.Buffer(512 << 20)
except MemoryError as error:
    print(error)
"""
    lines = cli.workers("dgx-1", code, *ONE, "--pool-limit", "1GiB").stdout.splitlines()
    assert lines[:4] == [
        "moorage could not allocate 512.00 MiB on cuda:0.",
        "  Cause:  It would take the pool past its limit.",
        "  Remedy: Free some data, raise --pool-limit, or let it move to the host with --memory "
        "paged or --memory overflow.",
        "  The pool holds 768.00 MiB of its limit of 1.00 GiB: loader 768.00 MiB.",
    ]
    assert len(lines) == 5 and lines[4].startswith("  The GPU has ")


def test_errors_name_the_value(cli):
    code = """
import moorage
for attempt in (
    lambda: moorage.Buffer(2 << 30),
    lambda: moorage.Buffer(-1),
    lambda: moorage.Buffer(1e3).nbytes == 1000 and moorage.trim("1GiB"),
    lambda: moorage.Buffer(1, library="my loader"),
    lambda: moorage.Buffer(1, stream="fast"),
    lambda: moorage.Buffer(1, device=7),
    lambda: moorage.record_stream([], 0),
):
    try:
        attempt()
    except Exception as error:
        print(type(error).__name__, str(error).splitlines()[0])
"""
    lines = cli.workers("dgx-1", code, *ONE, "--pool-limit", "1GiB").stdout.splitlines()
    starts = [
        "MemoryError moorage could not allocate 2.00 GiB on cuda:0",
        "RequestError cannot allocate -1 bytes",
        "RequestError cannot keep '1GiB' bytes",
        "RequestError 'my loader' cannot name a library",
        "RequestError 'fast' is not a CUDA stream",
        "Error finding GPU 7 failed",
        "RequestError this list does not own memory of the pool",
    ]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_buffers_alive_at_exit_and_in_a_fork_are_harmless(cli):
    code = """
import os, sys, threading, time, moorage
kept, cycle = moorage.Buffer(9), [moorage.Buffer(9)]
cycle.append(cycle)
if os.fork() == 0:
    del kept
    sys.exit()
assert os.wait()[1] == 0
threading.Thread(target=lambda held: time.sleep(60), args=(moorage.Buffer(9),), daemon=True).start()
"""
    done = cli.workers("dgx-1", code, *ONE, env={"PYTHONWARNINGS": "ignore"})
    assert [line for line in done.stderr.splitlines() if "simulated" not in line] == []


def test_a_daemon_thread_may_be_allocating_when_python_ends(cli):
    code = """
import threading, moorage
begun = threading.Event()
def work():
    while True:
        moorage.Buffer(256 << 20, stream=moorage._core.ANY_STREAM)  # Never the quick way.
        begun.set()
threading.Thread(target=work, daemon=True).start()
begun.wait()
"""
    done = cli.workers("dgx-1", code)
    assert [line for line in done.stderr.splitlines() if "simulated" not in line] == []


def test_an_outside_allocation_can_have_nearly_all_of_an_idle_pool(cli):
    code = """
import ctypes, moorage
from ctypes import byref, c_size_t, c_uint64, c_void_p
cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
moorage.Buffer(900 << 20)
cuda.moorage_sim_set_capacity(0, c_uint64(1024 << 20))
cuda.cuDevicePrimaryCtxRetain(byref(context), 0), cuda.cuCtxSetCurrent(context)
print(cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(1020 << 20)), moorage.stats()["held_bytes"])
"""
    assert cli.workers("dgx-1", code, *ONE).stdout.split() == ["0", "0"]


def test_peer_access_that_the_program_enables_covers_the_pool(cli):
    code = """
import ctypes, moorage
from ctypes import byref, c_size_t, c_uint64, c_void_p
cuda, owner, peer = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p()
block = moorage.Buffer(64)
cuda.cuDevicePrimaryCtxRetain(byref(owner), 0), cuda.cuDevicePrimaryCtxRetain(byref(peer), 1)
cuda.cuCtxSetCurrent(peer)
def has_access():
    return cuda.cuMemsetD8Async(c_uint64(block.ptr), 1, c_size_t(64), None) == 0
print(has_access(), cuda.cuCtxEnablePeerAccess(owner, 0), has_access())
"""
    done = cli.workers("dgx-1", code, "--workers", 2, "--visible", "all")
    assert "[0] False 0 True" in done.stdout


def test_an_allocation_log_replays(cli, tmp_path):
    code = "import moorage; kept = moorage.Buffer(1000); moorage.Buffer(3000); kept.free()"
    cli.workers("dgx-1", code, *ONE, env={"MOORAGE_ALLOCATION_LOG": tmp_path / "logs"})
    (log,) = (tmp_path / "logs").glob("allocations-*.csv")
    result = json.loads(cli.on("dgx-1", "replay", log, "--json").stdout)
    assert (result["operations"], result["peak_live_bytes"]) == (4, 4000)
