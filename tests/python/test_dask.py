"""Real Dask schedulers and workers, on simulated machines."""

import contextlib
import signal
import subprocess
import sys

import moorage
import pytest
from distributed import Client, Security
from engine_support import (
    LOOPBACK_ONLY,
    MIB,
    assert_paged,
    cpus_near,
    play,
    start,
    stop,
    two_sockets,
    uuids,
)
from moorage.dask import DuplicateDeviceError, verify
from moorage.dask._commands import for_dask

GPUS = uuids("dgx-1")


def test_workers_are_placed_at_every_start(cli, machine_file, tmp_path):
    found = play(cli, machine_file(change=two_sockets), "dask_job.py", "placement", tmp_path)

    half = moorage.devices("dgx-1")[0]["memory_bytes"] // 2
    for stage, indices in [("first", {6, 1}), ("restarted", {6, 1}), ("scaled", {6, 1, 4})]:
        assert set(map(int, found[stage])) == indices
        for name, worker in found[stage].items():
            assert worker["contexts"] == worker["sees"][:1] == [GPUS[int(name)][4:]]
            assert len(worker["sees"]) == 3
            assert worker["cpus"] == cpus_near(int(name))
            assert (worker["held"], worker["limit"]) == (64 * MIB, half)
            assert worker["guarded"] and "RANK" not in worker["env"]

    assert found["restarted"]["6"]["pid"] != found["first"]["6"]["pid"]
    assert found["restarted"]["1"]["pid"] == found["first"]["1"]["pid"]
    assert found["total"] == 256 * (1 + 2 + 3 + 4 + 9)
    assert {w["name"]: w["device"] for w in found["verified"]} == {n: GPUS[n] for n in (6, 1, 4)}
    assert "4 workers are more than the 3" in found["too many"]


def test_results_spill_to_the_host_and_to_disk_and_come_back(cli, tmp_path):
    found = play(cli, "dgx-1", "dask_job.py", "spilling", tmp_path)
    assert found["stored"] == [[4, 4, 4], 8 * MIB]
    assert found["totals"] == [512 * byte for byte in range(12)]
    assert "from device to host" in found["output"] and "from disk to device" in found["output"]
    assert sum(name.endswith(".csv") for name in found["logs"]) == 1


def test_a_task_may_be_larger_than_its_pool(cli, tmp_path):
    assert_paged(play(cli, "dgx-1", "dask_job.py", "paging", tmp_path))


def test_workers_that_share_a_gpu_sleep_and_wake(cli, tmp_path):
    found = play(cli, "dgx-1", "dask_job.py", "sharing", tmp_path)
    assert (found["held"], found["totals"]) == ([0, 0], [256 * 5] * 2)
    assert found["said"].count("awake, with 2.00 MiB on the GPU") == 2


def test_a_worker_with_two_gpus_owns_both(cli, machine_file, tmp_path):
    found = play(cli, machine_file(change=two_sockets), "dask_job.py", "pairs", tmp_path)
    assert [worker["devices"] for worker in found["verified"]] == [GPUS[2:4], GPUS[4:6]]
    for first in (2, 4):
        worker = found["workers"][str(first)]
        assert worker["contexts"] == worker["sees"][:2] == [n[4:] for n in GPUS[first : first + 2]]
        assert worker["cpus"] == cpus_near(first)
    assert found["held"] == [128 * MIB] * 2
    assert found["places"] == [["second"], ["first"]]


def test_a_managed_pool_may_be_larger_than_the_device(cli, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": uuids("dgx-a100-mig-mixed")[-1]}
    found = play(cli, "dgx-a100-mig-mixed", "dask_job.py", "managed_slice", tmp_path, env)
    assert found["live"] > found["slice"]


def test_a_spilled_result_keeps_its_library_or_says_why_it_cannot_return(cli, tmp_path):
    code = """
import sys, moorage
from moorage.dask._store import SpillStore
class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(first)
store = SpillStore(sys.argv[1], device_limit=1, host_limit=None)
store["good"] = moorage.Buffer(512, library="loader")
store["bad"] = [moorage.Buffer(512), Awkward(1, 2)]
assert store.host == {"good", "bad"}
kept = store["good"]
print(moorage.stats()["libraries"]["loader"]["live_bytes"])
store["bad"]
"""
    done = cli.python("dgx-1", code, tmp_path, status=1)
    assert done.stdout == "512\n"
    assert "'bad' was spilled, but holds an object that cannot be unpickled" in done.stderr


def certificate(folder):
    key, cert = str(folder / "key.pem"), str(folder / "cert.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    return key, cert


def test_two_hosts_join_over_tls_and_a_planted_duplicate_is_caught(cli, tmp_path):
    key, cert = certificate(tmp_path)
    address = tmp_path / "scheduler.json"
    common = ["--scheduler-file", address, "--protocol", "tls", *LOOPBACK_ONLY]
    common += ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
    dask = [sys.executable, "-m", "dask"]
    security = Security(tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key)

    with contextlib.ExitStack() as stack:

        def launch(name, machine, *command, visible=None):
            env = {"CUDA_VISIBLE_DEVICES": visible}
            process = start(cli, machine, *command, *common, log=tmp_path / name, env=env)
            stack.callback(stop, process)
            return process

        launch("scheduler", "dgx-1", *dask, "scheduler", "--port", "0")
        ours = ["--name", "a", "--devices", "2,5", "--pid-file", "a.pid", "--resources", "GPU=1"]
        first = launch("a", "dgx-1", "moorage", "dask-worker", *ours)
        launch("b", "polaris", *dask, for_dask.name, "worker", "--name", "b", visible="3")
        client = stack.enter_context(Client(scheduler_file=address, security=security, timeout=90))
        client.wait_for_workers(3, timeout=90)

        workers = verify(client)
        assert all(address.startswith("tls://127.0.0.1:") for address in workers)
        wanted = {"a-0": [GPUS[2]], "a-1": [GPUS[5]], "b": [uuids("polaris")[3]]}
        assert {worker["name"]: worker["contexts"] for worker in workers.values()} == wanted
        held = client.submit(lambda: moorage.Buffer(MIB).nbytes, resources={"GPU": 1})
        assert held.result(60) == MIB

        # One of Dask's own workers, which knows nothing of moorage.
        launch("c", "dgx-1", *dask, "worker", "--no-nanny", "--name", "stranger", visible="5")
        client.wait_for_workers(4, timeout=90)
        with pytest.raises(DuplicateDeviceError, match=f"share {GPUS[5]}") as caught:
            verify(client)
        assert all(name in str(caught.value) for name in ("'a-1'", "'stranger'"))
        assert "'a-0'" not in str(caught.value)
        assert len(verify(client, workers_per_gpu=2)) == 4

        assert int((tmp_path / "a.pid").read_text()) == first.pid
        first.send_signal(signal.SIGTERM)
        assert first.wait(60) == 0
        assert not (tmp_path / "a.pid").exists()
