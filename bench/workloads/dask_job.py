"""Start a cluster of the named package, and run a job whose results are three times the limit.

python dask_job.py moorage.dask|dask_cuda ROUNDS
"""

import importlib
import json
import sys
import time

LENGTH = 16 << 20  # Of int64, so 128 MiB in each result.
RESULTS = 24
LIMIT = RESULTS * LENGTH * 8 // 3


def make(index, salt):
    if index % 2:
        import torch

        return torch.arange(LENGTH, device="cuda") * (index + 1) + salt
    import cupy

    return cupy.arange(LENGTH, dtype=cupy.int64) * (index + 1) + salt


def checksum(array, tensor):
    """Each library reads the other's result. The weights make the order of elements count."""
    import cupy
    import torch

    weights = torch.arange(LENGTH, device="cuda") & 3
    first = int((torch.from_dlpack(array) * weights).sum())
    return first + int((cupy.from_dlpack(tensor) * cupy.from_dlpack(weights)).sum())


def expected(salt):
    fours = LENGTH // 4
    weighted_positions = 12 * fours * (fours - 1) + 14 * fours
    return sum(weighted_positions * (index + 1) + 6 * fours * salt for index in range(RESULTS))


def help_dask_to_spill():
    """Gives dask-cuda what it lacks for this job, as its user would have to. Returns what."""
    import cupy
    import torch
    from dask.sizeof import sizeof
    from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize

    def to_device(header, frames):
        return deserialize(header["host"], frames)

    def register(kind, to_host, from_host):
        def take_apart(array):
            header, frames = serialize(to_host(array))
            return {"host": header}, frames

        dask_serialize.register(kind, take_apart)
        dask_deserialize.register(kind, lambda *parts: from_host(to_device(*parts)))

    added = []
    for sample, to_host, from_host in [
        (cupy.arange(4), cupy.asnumpy, cupy.asarray),
        (torch.arange(4).cuda(), lambda t: t.cpu().numpy(), lambda a: torch.from_numpy(a).cuda()),
    ]:
        try:
            deserialize(*serialize(sample, serializers=("dask", "pickle"), on_error="raise"))
        except Exception:
            for registry in (dask_serialize, dask_deserialize):
                registry._lazy.pop(type(sample).__module__, None)
            register(type(sample), to_host, from_host)
            added.append(type(sample).__module__)
    sizeof.register(torch.Tensor, lambda tensor: tensor.nbytes)
    return added


def run_job(client, salt):
    from distributed import wait

    began = time.perf_counter()
    results = client.map(make, range(RESULTS), salt=salt)
    wait(results)
    spilled = sum(client.run(lambda dask_worker: len(dask_worker.data.host)).values())
    answer = sum(client.gather(client.map(checksum, results[::2], results[1::2])))
    seconds = time.perf_counter() - began
    if answer != expected(salt) or spilled < RESULTS * 2 // 3:
        sys.exit(f"the answer is {answer}, not {expected(salt)}, or only {spilled} results spilled")
    return seconds


def main(package, rounds):
    began = time.perf_counter()
    cluster_class = importlib.import_module(package).LocalCUDACluster
    from distributed import Client

    with (
        cluster_class(
            n_workers=1,
            device_memory_limit=LIMIT,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        client.submit(int).result()
        figures = {"start_s": time.perf_counter() - began, "job_s": [], "added": []}
        if rounds:
            # Importing the libraries and compiling their kernels is not part of the job.
            client.submit(lambda: checksum(make(0, 0), make(1, 0))).result()
            if package == "dask_cuda":
                figures["added"] = client.submit(help_dask_to_spill).result()
            figures["job_s"] = [run_job(client, salt) for salt in range(rounds)]
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
