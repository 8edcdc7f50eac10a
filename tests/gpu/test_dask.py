"""Dask on a real GPU: CuPy's and PyTorch's results spill and come back whole."""

import collections
import dataclasses
import importlib.util

import moorage
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="needs Dask")
MIB = 1 << 20


def samples():
    """Awkward results by name, the same at every call."""
    import cupy
    import torch

    array = cupy.arange(3 * 1024 * 1031, dtype=cupy.float32).reshape(3, 1024, 1031)
    tensor = torch.arange(3 * 1024 * 1031, device="cuda").reshape(3, 1024, 1031)
    weight = torch.nn.Parameter(torch.ones(4, 4, device="cuda"))
    weight.grad = torch.full((4, 4), 2.0, device="cuda")
    return {
        "cupy": array,
        "cupy transposed": array.transpose(2, 0, 1),
        "cupy strided": array[1:, ::7, 5::3],
        "cupy every other": array.ravel()[1::2],
        "cupy reversed": array[::-1, :, ::-1],
        "cupy broadcast": cupy.broadcast_to(array[0, 1], (50, 1031)),
        "cupy scalar": cupy.array(2.5),
        "cupy empty": [array[:0], array[0, 0]],
        "torch": tensor,
        "torch bfloat16": (tensor % 251).to(torch.bfloat16),
        "torch bool": tensor % 3 == 0,
        "torch permuted": tensor.permute(2, 0, 1),
        "torch strided": tensor[1:, ::7, 5::3],
        "torch expanded": tensor[0, 1].expand(50, 1031),
        "torch conjugate": (tensor[0] * (1 + 2j)).conj(),
        "torch scalar": torch.tensor(7, device="cuda"),
        "torch empty": [tensor[:0], tensor[0, 0]],
        "torch parameter": weight,
        "torch sparse": torch.eye(5, device="cuda").to_sparse(),
        "nested": {"a": [array[2], (tensor[1], "text")], "b": collections.deque([tensor[0].cpu()])},
        "object": Pair(array[1], tensor[2]),
    }


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def described(value):
    """`value` as plain data, with each array's type, place and a digest of its elements."""
    import hashlib

    import cupy
    import torch

    if isinstance(value, cupy.ndarray):
        return "cupy", value.shape, str(value.dtype), hashlib.sha1(value.tobytes()).hexdigest()
    if isinstance(value, torch.Tensor):
        host = value.detach().to_dense().resolve_conj().cpu().to(torch.complex128)
        facts = (type(value), value.device, value.dtype, value.layout, value.requires_grad)
        digest = hashlib.sha1(host.numpy().tobytes()).hexdigest()
        return str(facts), tuple(value.shape), digest, described(value.grad)
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, [described(item) for item in value]
    return described(vars(value)) if dataclasses.is_dataclass(value) else value


@pytest.mark.worker
@pytest.mark.parametrize("place", ["host", "disk"])
def test_awkward_results_come_back_whole(place, tmp_path):
    import torch
    from moorage.dask._store import SpillStore

    store = SpillStore(str(tmp_path), device_limit=1, host_limit=2 if place == "disk" else None)
    values = samples()
    torch.cuda.synchronize()
    wanted = described(values)
    before = moorage.stats()["live_bytes"]
    store.update(values)
    del values
    assert getattr(store, place) == set(wanted)
    assert moorage.stats()["live_bytes"] < before // 10
    for name, description in wanted.items():
        assert described(store[name]) == description, name


@pytest.mark.worker
def test_a_result_that_another_stream_is_still_writing(tmp_path):
    import torch
    from moorage.dask._store import SpillStore

    store = SpillStore(str(tmp_path), device_limit=1, host_limit=None)
    tensor = torch.zeros(MIB, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tensor += 1
    store["late"] = tensor
    assert store.host == {"late"}
    assert int(store["late"].sum()) == MIB


def make(index):
    import cupy
    import torch

    if index % 2:
        return torch.full((4 * MIB,), index, device="cuda", dtype=torch.bfloat16)
    return cupy.full(2 * MIB, index, dtype=cupy.int32)


def total(array, tensor):
    import torch

    return int(torch.from_dlpack(array).sum()) + int(tensor.double().sum())


def test_a_mixed_job_three_times_the_limit_on_two_workers():
    from distributed import Client, wait
    from moorage.dask import DuplicateDeviceError, LocalCUDACluster, verify

    device = moorage.devices()[0]["uuid"]
    with (
        LocalCUDACluster(
            [device],
            workers_per_gpu=2,
            device_memory_limit="32MiB",
            rmm_pool_size="64MiB",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        workers = verify(client)
        assert [(w["device"], w["contexts"]) for w in workers.values()] == [(device, [device])] * 2
        with pytest.raises(DuplicateDeviceError):
            verify(client, workers_per_gpu=1)

        # Arrays on one worker and tensors on the other, so that both kinds have to travel.
        first, second = workers
        arrays = client.map(make, range(0, 24, 2), workers=[first])
        tensors = client.map(make, range(1, 24, 2), workers=[second])
        wait(arrays + tensors)
        figures = client.run(lambda dask_worker: (len(dask_worker.data.host), moorage.stats()))
        for address, library in ((first, "cupy"), (second, "torch")):
            spilled, stats = figures[address]
            assert spilled >= 8 and stats["live_bytes"] <= 32 * MIB, figures
            assert stats["libraries"][library]["allocations"] >= 12, figures

        totals = [
            client.submit(total, *pair, workers=[(first, second)[index % 2]])
            for index, pair in enumerate(zip(arrays, tensors, strict=True))
        ]
        wanted = [2 * MIB * index + 4 * MIB * (index + 1) for index in range(0, 24, 2)]
        assert client.gather(totals) == wanted
