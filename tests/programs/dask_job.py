"""Real Dask clusters for test_dask.py."""

# ruff: noqa: E402
import ctypes

# As `import spacy` does. Each worker runs this line again, before any of Dask's code.
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0

import os
import signal
from pathlib import Path

import moorage
from distributed import Client, wait
from engine_support import MIB, contents, filled, perform, whereabouts
from moorage.dask import LocalCUDACluster, verify

LOOPBACK_ONLY = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def by_name(client):
    found = client.run(lambda dask_worker: (dask_worker.name, whereabouts()))
    return dict(found.values())


def die_once(mark):
    if not os.path.exists(mark):
        Path(mark).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return filled(9)


def total(buffer):
    return sum(contents(buffer)[::4096])


def placement():
    options = {"n_workers": 2, "rmm_pool_size": "64 MiB", "rmm_maximum_pool_size": 0.5}
    with (
        LocalCUDACluster("6,1,4", **options, **LOOPBACK_ONLY) as cluster,
        Client(cluster) as client,
    ):
        found = {"first": by_name(client)}

        on_six = {"workers": [6], "allow_other_workers": True}
        parts = [client.submit(filled, byte, **on_six) for byte in range(1, 5)]
        wait(parts)
        parts.append(client.submit(die_once, "died", **on_six))
        found["total"] = client.submit(sum, client.map(total, parts, workers=[1])).result()
        client.wait_for_workers(2)
        found["restarted"] = by_name(client)

        cluster.scale(3)
        client.wait_for_workers(3)
        found["scaled"] = by_name(client)
        found["verified"] = list(verify(client).values())
        try:
            cluster.scale(4)
        except moorage.RequestError as error:
            found["too many"] = str(error)
        return found


def places(dask_worker):
    store = dask_worker.data
    counts = [len(place) for place in (store.device, store.host, store.disk)]
    return counts, moorage.stats()["live_bytes"]


def spilling():
    import dask.config

    # The host tier is to be filled by results alone, not by the size of the interpreter.
    shares = {"target": 0.002, "spill": False, "pause": False, "terminate": False}
    dask.config.set({f"distributed.worker.memory.{name}": share for name, share in shares.items()})
    options = {"device_memory_limit": "8MiB", "memory_limit": "4GiB", "log_spilling": True}
    with (
        LocalCUDACluster([3], rmm_log_directory="logs", **options, **LOOPBACK_ONLY) as cluster,
        Client(cluster) as client,
    ):
        results = client.map(lambda byte: {"part": [filled(byte, 2 * MIB)]}, range(12))
        wait(results)
        (stored,) = client.run(places).values()
        totals = client.gather(client.map(lambda result: total(result["part"][0]), results))
        return {"stored": stored, "totals": totals, "logs": os.listdir("logs")}


if __name__ == "__main__":
    perform(globals())
