"""What the programs that test Dask, Spark and Ray run inside their tasks, and how they are run."""

import ctypes
import json
import os
import runpy
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import moorage

HERE = Path(__file__).resolve().parent
MIB = 1 << 20
LOOPBACK_ONLY = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def uuids(machine):
    """A built-in machine's devices, whatever this process may see."""
    found = []
    for gpu in json.loads((HERE.parents[1] / "machines" / f"{machine}.json").read_text())["gpus"]:
        found += [one["uuid"] for one in gpu.get("mig") or [gpu]]
    return found


def cuda():
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuInit(0) == 0
    return driver


def seen_devices():
    """By ordinal, each device's UUID without its prefix, and whether it has a context."""
    driver, count = cuda(), ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    found = {}
    for ordinal in range(count.value):
        raw, flags, active = ctypes.create_string_buffer(16), ctypes.c_uint(), ctypes.c_int()
        driver.cuDeviceGetUuid_v2(raw, ordinal)
        driver.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active))
        found[str(uuid.UUID(bytes=raw.raw))] = bool(active.value)
    return found


def filled(byte, size=MIB):
    """The simulator lets the host write device memory."""
    buffer = moorage.Buffer(size)
    ctypes.memset(buffer.ptr, byte, size)
    return buffer


def contents(buffer):
    return ctypes.string_at(buffer.ptr, buffer.nbytes)


def whereabouts():
    """Allocates from the pool, and says where that really happened."""
    buffer = filled(1)
    stats = moorage.stats()
    assert stats["live_bytes"] >= buffer.nbytes
    seen = seen_devices()
    return {
        "pid": os.getpid(),
        "sees": list(seen),
        "contexts": [name for name, is_open in seen.items() if is_open],
        "limit": stats["limit_bytes"],
        "held": stats["held_bytes"],
        "cpus": sorted(os.sched_getaffinity(0)),
        "guarded": "libmoorage_guard" in Path("/proc/self/maps").read_text(),
        "env": dict(os.environ),
    }


def outgrow():
    """Works on 1.5 times the pool's limit, and checks the results."""
    limit = moorage.stats()["limit_bytes"]
    runpy.run_path(HERE.parents[1] / "examples/oversized.py")["work"](limit // 8 // MIB * MIB)
    return dict(moorage.stats())


def assert_paged(stats):
    assert stats["peak_held_bytes"] <= stats["limit_bytes"] < stats["peak_bytes"]
    assert stats["paged_in_bytes"] > 0 and stats["paged_out_bytes"] > 0


class Eager:
    """Uses the GPU while it is being unpickled, which is before the task's function is called."""

    def __reduce__(self):
        return whereabouts, ()


def open_context(ordinal):
    """The driver's status."""
    return cuda().cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), ordinal)


def two_sockets(machine):
    """Makes a dgx-1 stand for this host: GPUs 0-3 are near its first CPU, and 4-7 its last."""
    cpus = sorted(os.sched_getaffinity(0))
    for field in ("numa_nodes", "nics", "smt_sibling_offset", "core_cpus"):
        machine.pop(field, None)
    machine["cpus"] = ",".join(map(str, cpus))
    for index, gpu in enumerate(machine["gpus"]):
        gpu.update(cpus=str(cpus[0 if index < 4 else -1]), numa_node=None)


def new_uuids(machine):
    """So that the claims of tests that run meanwhile are for other GPUs."""
    for gpu in machine["gpus"]:
        gpu["uuid"] = f"GPU-{uuid.uuid4()}"


def cpus_near(index):
    return [sorted(os.sched_getaffinity(0))[0 if index < 4 else -1]]


def start(cli, machine, *command, log, env=None):
    """Start a command on a simulated machine, in a process group of its own."""
    folders = os.pathsep.join([str(HERE), *cli.environment().get("PYTHONPATH", "").split(":")])
    with open(log, "w") as file:
        return cli.start(
            *("simulate", machine, "--", *command),
            env={"PYTHONPATH": folders.rstrip(":"), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=log.parent,
            start_new_session=True,
        )


def stop(process):
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        assert process.poll() is not None
    process.wait()


def play(cli, machine, program, scene, folder, env=None):
    """Run a function of a program in tests/programs, and return what it returned and printed."""
    log, answer = folder / "output", folder / "answer.json"
    script = HERE.parent / "programs" / program
    process = start(cli, machine, sys.executable, script, scene, answer, log=log, env=env)
    try:
        status = process.wait(240)
    finally:
        stop(process)
    output = log.read_text(errors="replace")
    assert status == 0, output[-8000:]
    return json.loads(answer.read_text()) | {"output": output}


def perform(scenes):
    """The other side of `play`."""
    Path(sys.argv[2]).write_text(json.dumps(scenes[sys.argv[1]]()))
