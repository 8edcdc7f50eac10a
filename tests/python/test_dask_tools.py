"""What other programs use of dask-cuda: ways to start its workers, and its utilities."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys

import moorage
import pytest
from distributed import Client, Worker
from distributed.utils import cli_keywords
from engine_support import LOOPBACK_ONLY, MIB, play, start, stop, uuids
from moorage.dask import utils, verify

GPUS = uuids("dgx-1")


@pytest.mark.parametrize("scene", ["batch_job", "specified"])
def test_dask_jobqueue_and_a_spec_cluster_get_placed_workers(cli, tmp_path, scene):
    found = play(cli, "dgx-1", "dask_job.py", scene, tmp_path, {"CUDA_VISIBLE_DEVICES": 5})
    (worker,) = found["workers"]
    assert (worker["contexts"], worker["held"]) == ([GPUS[5][4:]], 64 * MIB)


def test_the_commands_that_dask_cloudprovider_writes(cli, tmp_path):
    """On virtual machines it names a class or a module, and on ECS `dask-cuda-worker`."""
    link, file = tmp_path / "dask-cuda-worker", str(tmp_path / "scheduler.json")
    link.symlink_to(cli.path)
    flags = cli_keywords({"rmm_pool_size": "64MiB"}, cls=Worker, cmd="moorage.dask")
    options = {"scheduler_file": file, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    spec = json.dumps({"cls": "moorage.dask.CUDAWorker", "opts": options | {"name": "class"}})
    joining = ["--scheduler-file", file, *LOOPBACK_ONLY]
    commands = [
        [sys.executable, "-m", "dask", "scheduler", "--port", "0", *joining],
        [sys.executable, "-m", "distributed.cli.dask_spec", "--spec", spec],
        [link, "--name", "ecs", "--nthreads", "1", "--memory-limit", "4GB", *flags, *joining],
    ]
    with contextlib.ExitStack() as stack:
        for index, command in enumerate(commands):
            log, env = tmp_path / f"{index}.log", {"CUDA_VISIBLE_DEVICES": index}
            stack.callback(stop, start(cli, "dgx-1", *command, log=log, env=env))
        client = stack.enter_context(Client(scheduler_file=file, timeout=90))
        client.wait_for_workers(2, timeout=90)
        found = {worker["name"]: worker["device"] for worker in verify(client).values()}
        assert found == {"class": GPUS[1], "ecs": GPUS[2]}


@pytest.mark.parametrize("named_by", ["address", "file"])
def test_a_scheduler_that_never_answers_ends_the_workers_quietly(cli, tmp_path, named_by):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        scheduler = {
            "address": [f"tcp://127.0.0.1:{closed.getsockname()[1]}"],
            "file": ["--scheduler-file", tmp_path / "missing.json"],
        }[named_by]
        flags = ["--death-timeout", "0.5", "--devices", "0,1", "--pid-file", tmp_path / "pid"]
        printed = cli.on("dgx-1", "dask-worker", *scheduler, *flags, *LOOPBACK_ONLY).stderr
    assert printed.count("within --death-timeout, 0.5 s") == 1
    assert "Traceback" not in printed and not (tmp_path / "pid").exists()


def test_the_utilities_describe_the_machine_without_starting_cuda(cli):
    code = """
import json, moorage.dask
from moorage import _core
u = moorage.dask.utils
slices, names = u.get_gpu_count_mig(return_uuids=True)
print(json.dumps([
    u.get_n_gpus(), u.get_gpu_count(), names, u.cuda_visible_devices(1), u.get_gpu_uuid(0),
    u.get_device_total_memory(), u.get_device_total_memory(names[-1]), u.get_cpu_affinity(1)[:2],
    u.parse_device_bytes(0.3, 0, 256), u.parse_device_memory_limit("default"),
    _core.cuda_has_started(),
]))
moorage.dask.initialize.initialize(enable_nvlink=True)
print(_core.cuda_has_started())
u.get_gpu_uuid(99)
"""
    machine = "dgx-a100-mig-mixed"
    done = cli.python(machine, code, env={"CUDA_VISIBLE_DEVICES": "2,1,3"}, status=1)
    devices = moorage.devices(machine)
    total, near = devices[0]["memory_bytes"], int(devices[1]["cpus"].split("-")[0])
    answers, started = done.stdout.splitlines()
    assert json.loads(answers) == [
        *(3, 8, [name for name in uuids(machine) if name.startswith("MIG")], "1,3,2"),
        *(devices[0]["uuid"], total, devices[-1]["memory_bytes"], [near, near + 1]),
        *(int(total * 0.3) // 256 * 256, int(total * 0.8), False),
    ]
    assert started == "True"
    assert "no effect without distributed-ucxx" in done.stderr
    assert "99 is not a device of this machine; choose from 0, 1" in done.stderr


def test_a_list_of_devices_is_read_as_raft_dask_needs():
    assert utils.nvml_device_index(0, "6,1") == utils.nvml_device_index(1, [1, 6]) == 6
    assert utils.nvml_device_index(1, "6,GPU-ab") == "GPU-ab"


def test_the_simulated_nvml_says_not_supported_of_what_it_lacks(cli):
    code = """
import ctypes, pynvml
pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
for query in (pynvml.nvmlDeviceGetPowerUsage, pynvml.nvmlDeviceGetFanSpeed):
    try:
        query(gpu)
    except pynvml.NVMLError as error:
        print(type(error).__name__)
print(pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).total)
print(pynvml.nvmlDeviceIsMigDeviceHandle(gpu).value)
print(pynvml.nvmlDeviceGetComputeRunningProcesses_v2(gpu))
print(hasattr(ctypes.CDLL("libnvidia-ml.so.1"), "nvmlInit"))
"""
    total = moorage.devices("dgx-1")[0]["memory_bytes"]
    wanted = ["NVMLError_NotSupported"] * 2 + [str(total), "0", "[]", "False"]
    assert cli.python("dgx-1", code).stdout.splitlines() == wanted


def test_a_cluster_starts_where_nvml_refuses_dasks_plots(cli):
    code = """
from distributed.system_monitor import SystemMonitor
from moorage.dask.worker_spec import worker_spec
worker_spec()
SystemMonitor().update()
"""
    env = {"MOORAGE_SIMULATE_NVML": "nvmlDeviceGetMemoryInfo=4"}  # As for a GPU in MIG mode.
    assert "Dask's GPU plots are off" in cli.python("dgx-1", code, env=env).stderr


@pytest.mark.parametrize(
    ("home", "module", "python"),
    [
        ("lib/python3.13/site-packages/moorage", "_core.abi3.so", "python3.13"),
        ("moorage", "_core.abi3.so", "python3"),  # As `pip install --target` leaves it.
        ("moorage", "_core.cpython-311-x86_64-linux-gnu.so", "python3.11"),
    ],
)
def test_the_command_finds_the_python_that_it_was_installed_for(
    cli, tmp_path, home, module, python
):
    for folder in tmp_path / "bin", tmp_path / home / "lib":
        folder.mkdir(parents=True)
    for file in module, "lib/moorage.version":
        (tmp_path / home / file).touch()
    (tmp_path / "bin" / python).write_text('#!/bin/sh\necho "$0"\n')
    (tmp_path / "bin" / python).chmod(0o755)
    command = [shutil.copy(cli.path, tmp_path / "bin"), "dask-worker"]
    assert subprocess.check_output(command, text=True) == f"{tmp_path}/bin/{python}\n"
