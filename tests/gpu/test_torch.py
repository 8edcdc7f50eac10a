import gc
import os
import pickle
import subprocess

import moorage
import pytest

MiB = 1 << 20
SPIN = 400_000_000  # Cycles: about 200 ms.
worker = pytest.mark.worker


def empty(size):
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cuda")


def live(library="torch"):
    return moorage.stats()["libraries"][library]["live_bytes"]


@worker()
def test_statistics_count_torch_alone_with_native_keys():
    import cupy
    import torch

    assert not torch.cuda.is_initialized() and moorage.stats()["held_bytes"] == 0
    empty(200 * MiB)
    torch.cuda.reset_peak_memory_stats()
    first, _second, _array = empty(64 * MiB), empty(32 * MiB), cupy.empty(128 * MiB, "u1")
    del first
    for api in (torch.cuda, torch.accelerator):
        assert (api.memory_allocated(), api.max_memory_allocated()) == (32 * MiB, 96 * MiB)
        assert api.max_memory_reserved() >= api.memory_reserved() >= 96 * MiB
    _small = empty(1000)
    stats = torch.cuda.memory_stats()
    assert stats["allocated_bytes.small_pool.current"] == 1024
    assert stats["requested_bytes.small_pool.current"] == 1000
    assert stats["allocation.large_pool.current"] == 1
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert (live(), live("cupy")) == (32 * MiB + 1024, 128 * MiB)

    empty(1024 * MiB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 128 * MiB


@worker()
def test_snapshot_and_history_open_in_the_viewer(tmp_path):
    import cupy
    import torch
    from torch.cuda import _memory_viz

    torch.cuda.memory._record_memory_history()
    kept, _array = empty(3 * MiB), cupy.empty(MiB, "u1")
    empty(5 * MiB)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    (active,) = [block for block in blocks if block["state"] == "active_allocated"]
    assert (active["address"], active["size"]) == (kept.data_ptr(), 3 * MiB)
    assert "empty" in [frame["name"] for frame in active["frames"]]
    assert (
        sum(s["total_size"] for s in torch.cuda.memory_snapshot()) == torch.cuda.memory_reserved()
    )
    actions = [entry["action"] for entry in snapshot["device_traces"][0]]
    assert actions[0] == "segment_alloc"
    actions = [action for action in actions if not action.startswith("segment")]
    assert actions[:4] == ["alloc", "alloc", "free_requested", "free_completed"]
    assert "<html>" in _memory_viz.trace_plot(snapshot)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "3.0MiB" in _memory_viz.trace(snapshot)


@worker("--pool-limit", "1GiB")
def test_out_of_memory_is_torchs_own_and_can_be_recovered_from():
    import cupy
    import torch
    from accelerate.utils import find_executable_batch_size

    _array = cupy.empty(256 * MiB, "u1")
    torch.cuda.init()
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: seen.append(figures))
    with pytest.raises(
        torch.OutOfMemoryError, match=r"(?s)^CUDA out of memory\. .*cupy 256.00 MiB"
    ):
        empty(2048 * MiB)
    assert [figures[:2] for figures in seen] == [(0, 2048 * MiB)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1

    @find_executable_batch_size(starting_batch_size=2048)
    def fit(batch):
        return empty(batch * MiB).numel() // MiB

    assert 384 <= fit() <= 768


@worker()
def test_per_process_fraction():
    import torch

    torch.cuda.set_per_process_memory_fraction(512 * MiB / torch.cuda.mem_get_info()[1])
    _kept = empty(400 * MiB)
    with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
        empty(200 * MiB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert empty(200 * MiB).is_cuda


@worker("--pool-limit", "3GiB")
def test_cudnn_benchmark_in_an_empty_and_a_nearly_full_pool():
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    for filler, batch in ((0, 32), (2700, 31)):
        _filler = empty(filler * MiB)
        layer, images = torch.nn.Conv2d(64, 128, 3), torch.randn(batch, 64, 56, 56)
        layer(images).square().mean().backward()
        expected, layer.weight.grad = layer.weight.grad, None
        layer.cuda()(images.cuda()).square().mean().backward()
        torch.testing.assert_close(layer.weight.grad.cpu(), expected, rtol=1e-2, atol=1e-4)


@worker()
def test_record_stream_protects_a_block_from_other_libraries():
    import cupy
    import torch

    cupy.zeros(1).fill(1)
    source, result = torch.ones(16 * MiB, device="cuda"), torch.zeros(16 * MiB, device="cuda")
    address, side = source.data_ptr(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SPIN)
        result.copy_(source)
    source.record_stream(side)
    del source
    assert cupy.zeros(16 * MiB, "f4").data.ptr != address
    torch.cuda.synchronize()
    assert result.min().item() == 1


def train(step_of, between_steps):
    import torch

    torch.manual_seed(0)
    model = torch.nn.ModuleList([torch.nn.Linear(256, 256) for _ in range(3)]).cuda()

    def forward(batch):
        hidden = model[0](batch).tanh()
        if batch.sum().item() > 0:  # Breaks the graph, and branches on the data.
            return model[1](hidden).square().mean()
        return model[2](hidden).abs().mean()

    optimizer, step, losses = torch.optim.SGD(model.parameters(), lr=0.1), step_of(forward), []
    for _ in range(20):
        torch.compiler.cudagraph_mark_step_begin()
        loss = step(torch.randn(64, 256, device="cuda"))
        loss.backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        between_steps()
    return losses


@worker(TORCHINDUCTOR_COMPILE_THREADS="1")
def test_reduce_overhead_shares_no_address_with_cupy():
    import cupy
    import torch
    from torch._inductor import cudagraph_trees

    markers = []
    expected = train(lambda forward: forward, lambda: None)
    losses = train(
        lambda forward: torch.compile(forward, mode="reduce-overhead"),
        lambda: markers.append(cupy.full(64 * 256, 7, "f4")),
    )
    assert losses == pytest.approx(expected, rel=1e-4)
    assert all(bool((marker == 7).all()) for marker in markers)
    assert cudagraph_trees.get_manager(0).debug_checkpointing_counter > 0


@worker()
def test_a_graph_keeps_its_memory_until_it_is_deleted():
    import cupy
    import torch

    values, graph = torch.ones(32 * MiB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        moorage.Buffer(MiB, stream=moorage._core.ANY_STREAM)  # Only a wait would bring it back.
        total = ((values * 2) + 1).sum()
        torch.cuda.empty_cache()
    torch.cuda.empty_cache()
    markers = [cupy.full(32 * MiB, 7, "f4") for _ in range(3)]
    values.fill_(0.5)
    graph.replay()
    assert total.item() == 64 * MiB
    assert all(bool((marker == 7).all()) for marker in markers)
    del graph, total, markers, values
    torch.cuda.empty_cache()
    assert moorage.stats()["held_bytes"] <= 64 * MiB


@worker()
def test_mem_pool(tmp_path):
    import torch

    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        address = empty(64 * MiB).data_ptr()
    assert empty(64 * MiB).data_ptr() != address
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        assert empty(64 * MiB).data_ptr() == address
    assert [segment["address"] for segment in pool.snapshot()] == [address]
    del pool
    assert moorage.stats()["held_bytes"] == 64 * MiB

    (tmp_path / "own.cpp").write_text(
        "#include <cuda_runtime_api.h>\n"
        'extern "C" void* take(size_t n, int, void*) { void* p; cudaMalloc(&p, n); return p; }\n'
        'extern "C" void give(void* p, size_t, int, void*) { cudaFree(p); }\n'
    )
    build = ["nvcc", "-shared", "-Xcompiler", "-fPIC", "own.cpp", "-o", "own.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    source = torch.cuda.memory.CUDAPluggableAllocator(str(tmp_path / "own.so"), "take", "give")
    pool = torch.cuda.MemPool(source.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.ones(MiB, device="cuda")
    assert live() == 0 and len(pool.snapshot()) == 1
    assert torch.cuda.memory_allocated() == 4 * MiB
    assert tensor.sum().item() == MiB
    del tensor, pool


def start_nccl(folder):
    import torch

    device = torch.device("cuda", 0)
    address = f"file://{folder}/store"
    torch.distributed.init_process_group("nccl", address, rank=0, world_size=1, device_id=device)
    return torch.distributed.group.WORLD._get_backend(device)


@worker(NCCL_SOCKET_IFNAME="lo")
def test_nccl_registers_a_mem_pool_and_other_tensors_stay_in_the_pool(tmp_path):
    import torch

    backend = start_nccl(tmp_path)
    pools = [torch.cuda.MemPool()]
    if backend.supports_tensor_alloc(torch.device("cuda", 0)):
        pools.append(torch.cuda.MemPool(backend.mem_allocator))
    for pool in pools:
        with torch.cuda.use_mem_pool(pool):
            before = torch.ones(8 * MiB, device="cuda")
        backend.register_mem_pool(pool)
        with torch.cuda.use_mem_pool(pool):
            after = torch.ones(16 * MiB, device="cuda")
        torch.distributed.all_reduce(after)
        assert (before.min().item(), after.min().item()) == (1, 1)
        backend.deregister_mem_pool(pool)  # It refuses a segment that it was never told of.
        del before, after
    _kept = empty(256 * MiB)
    assert live() >= 256 * MiB
    torch.distributed.destroy_process_group()


@worker(off_pool=True, TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="1", NCCL_SOCKET_IFNAME="lo")
def test_when_nccl_registers_every_tensor_they_come_from_torchs_own_allocator(tmp_path):
    import torch

    early = torch.ones(MiB, device="cuda")
    start_nccl(tmp_path)
    late = torch.ones(16 * MiB, device="cuda")
    assert (live(), torch.cuda.memory_allocated()) == (4 * MiB, 68 * MiB)
    for tensor in early, late:
        torch.distributed.all_reduce(tensor)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = (late * 2).sum() + early.sum()
    graph.replay()
    assert total.item() == 33 * MiB
    del graph, early, late, tensor
    torch.cuda.empty_cache()
    torch.distributed.destroy_process_group()


def add_one(inbox, outbox):
    import torch

    for tensor in inbox.get():
        tensor += 1
    torch.cuda.synchronize()
    del tensor
    gc.collect()
    outbox.put(moorage.stats()["held_bytes"])


def share_tensors():
    import torch

    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=add_one, args=(inbox, outbox))
    child.start()
    tensors = [torch.zeros(size, device="cuda") for size in (5, 30 * MiB)]
    inbox.put(tensors)
    assert outbox.get(timeout=60) == 0
    child.join()
    assert child.exitcode == 0
    assert all(bool((tensor == 1).all()) for tensor in tensors)


def deny_pidfd_getfd():
    """As containers do, with a seccomp filter that children inherit."""
    import ctypes
    import struct

    load, jump_if_equal, give, pidfd_getfd = 0x20, 0x15, 0x06, 438
    rules = [(load, 0, 0, 0), (jump_if_equal, 0, 1, pidfd_getfd)]
    rules += [(give, 0, 0, 0x50001), (give, 0, 0, 0x7FFF0000)]  # EPERM; allow.
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
    assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
    assert libc.syscall(pidfd_getfd, -1, 0, 0) == -1 and ctypes.get_errno() == 1


@worker()
def test_tensors_cross_processes_without_ptrace_rights():
    deny_pidfd_getfd()
    share_tensors()


@worker("--memory", "plain")
def test_tensors_cross_processes_on_plain_allocations():
    share_tensors()


@worker()
def test_the_profiler_sees_memory():
    import torch

    with torch.profiler.profile(profile_memory=True) as profile:
        _kept = empty(8 * MiB)
    assert max(event.device_memory_usage for event in profile.key_averages()) == 8 * MiB


@pytest.mark.whole_gpu
@worker(off_pool=True, CXX="false", MOORAGE_CACHE_DIR=f"/tmp/moorage-no-bridge-{os.getuid()}")
def test_without_a_bridge_torchs_cache_is_emptied_for_others():
    import cupy
    import torch

    size = int(0.6 * torch.cuda.mem_get_info()[1])
    empty(size)
    assert torch.cuda.memory_reserved() >= size
    assert cupy.empty(size, "u1").size == size
    assert live() < size
    assert empty(size).numel() == size


@worker("--gpu-size", "2GiB", "--pool-limit", "1GiB")
def test_the_runtime_nvml_and_nvidia_smi_show_a_gpu_size():
    import subprocess

    import torch

    assert torch.cuda.get_device_properties(0).total_memory == 2048 * MiB
    kept = empty(1536 * MiB).fill_(1)
    assert torch.cuda.mem_get_info() == (512 * MiB, 2048 * MiB)
    assert torch.cuda.device_memory_used() == 1536 * MiB  # It asks NVML.
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    assert set(subprocess.check_output(query, text=True).split()) == {"2048"}
    with pytest.raises(torch.OutOfMemoryError, match="--gpu-size"):
        empty(513 * MiB)
    assert int(kept[-1]) == 1
