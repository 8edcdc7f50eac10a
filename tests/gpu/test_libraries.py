"""CuPy, Numba, RMM and JAX on the pool, alone and together."""

import gc
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import moorage
import pytest

MiB = 1 << 20
ROOT = Path(__file__).resolve().parents[2]
worker = pytest.mark.worker


def live(library):
    return moorage.stats()["libraries"][library]["live_bytes"]


def stall(stream):
    """Keep a CuPy stream busy for about 300 ms."""
    import cupy

    source = 'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() - t < 6e8;); }'
    with stream:
        cupy.RawKernel(source, "spin")((1,), (1,), ())


@worker("--pool-limit", "1GiB")
def test_cupy_collects_garbage_then_raises_its_own_error():
    import cupy

    gc.disable()
    cycle = [cupy.empty(800 * MiB, "u1")]
    cycle.append(cycle)
    del cycle
    _kept = cupy.empty(800 * MiB, "u1")
    message = r"(?s)^Out of memory allocating 2,147,483,648 bytes .*cupy 800.00 MiB"
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=message):
        cupy.empty(2048 * MiB, "u1")
    assert int(cupy.ones(MiB, "u1").sum()) == MiB
    assert cupy.empty(0).size == 0


@worker()
def test_cupys_default_pool_describes_the_shared_one():
    import cupy

    pool = cupy.get_default_memory_pool()
    _kept = cupy.empty(64 * MiB, "u1")
    cupy.empty(256 * MiB, "u1")
    assert (pool.used_bytes(), pool.total_bytes()) == (64 * MiB, 320 * MiB)
    pool.free_all_blocks()
    assert pool.total_bytes() == 64 * MiB
    pool.set_limit(size=100 * MiB)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to"):
        cupy.empty(64 * MiB, "u1")


@worker()
def test_cupy_frees_on_the_allocating_stream_and_records_others():
    import cupy

    busy = cupy.cuda.Stream(non_blocking=True)
    cupy.empty(512 * MiB, "u1")
    for allocating in (busy, cupy.cuda.Stream.null):
        with allocating:
            source = cupy.ones(64 * MiB, "u1")
        result = cupy.zeros_like(source)
        cupy.cuda.Device().synchronize()
        stall(busy)
        result.data.copy_from_device_async(source.data, source.nbytes, busy)
        if allocating is not busy:
            moorage.record_stream(source, busy)
        address = source.data.ptr
        del source
        assert cupy.zeros(64 * MiB, "u1").data.ptr != address
        busy.synchronize()
        assert int(result.min()) == 1


@worker()
def test_cupys_destroyed_streams_strand_nothing():
    import cupy

    for _ in range(100):
        with cupy.cuda.Stream() as stream:
            cupy.ones(256 * MiB, "u1")
        stream.synchronize()
    assert moorage.stats()["peak_held_bytes"] <= 512 * MiB


@worker()
def test_a_cupy_graph_keeps_its_temporaries():
    import cupy

    values, result = cupy.ones(8 * MiB, "f4"), cupy.zeros(8 * MiB, "f4")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        cupy.add(values * 2, 5, out=result)
        stream.begin_capture()
        cupy.add(values * 2, 1, out=result)
        graph = stream.end_capture()
        moorage.trim()
        markers = [cupy.full(8 * MiB, 7, "f4") for _ in range(4)]
        graph.launch()
        assert bool((result == 3).all())
        assert all(bool((marker == 7).all()) for marker in markers)


@worker()
def test_no_library_breaks_another_threads_cupy_capture():
    import cupy
    import rmm
    import torch
    from numba import cuda

    def churn():
        with cupy.cuda.Stream(non_blocking=True):
            cupy.empty(300 * MiB, "u1")
        torch.empty(300 * MiB, dtype=torch.uint8, device="cuda")
        # On the default stream, RMM itself would synchronise.
        rmm.DeviceBuffer(size=300 * MiB, stream=rmm_stream)
        for _ in range(3):
            cuda.device_array(300 * MiB, "u1")
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
        moorage.trim()

    values = cupy.zeros(MiB, "f4")
    values += 1
    rmm_stream = rmm.pylibrmm.stream.Stream()
    cupy.cuda.Device().synchronize()
    with ThreadPoolExecutor(1) as other, cupy.cuda.Stream(non_blocking=True) as stream:
        other.submit(churn).result()  # Each library starts up outside the capture.
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        values += 1
        other.submit(churn).result()
        values += 1
        stream.end_capture().launch()
        assert float(values.min()) == 3


@worker(CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")
@pytest.mark.parametrize("library", ["cupy", "buffer"])
def test_two_threads_per_thread_streams_are_not_one(library):
    import cupy

    null, size = cupy.cuda.Stream.null, 64 * MiB
    make = {
        "cupy": lambda: cupy.empty(size, "u1"),
        "buffer": lambda: moorage.Buffer(size, stream=null),
    }[library]

    def filled(value):
        with null:
            owner = make()
            address = owner.__cuda_array_interface__["data"][0]
            cupy.cuda.runtime.memsetAsync(address, value, size, cupy.cuda.Stream.ptds.ptr)
            cupy.cuda.Stream.ptds.synchronize()
        return owner, address

    result = cupy.zeros(size, "u1")
    source, address = filled(1)
    stall(cupy.cuda.Stream.ptds)
    on_device = cupy.cuda.runtime.memcpyDeviceToDevice
    cupy.cuda.runtime.memcpyAsync(result.data.ptr, address, size, on_device, 2)
    del source
    with ThreadPoolExecutor(1) as other:
        other.submit(filled, 7).result()
    assert int(result.max()) == 1


@worker("--pool-limit", "1GiB")
def test_numba():
    import numpy
    from numba import cuda

    stream = cuda.stream()
    values = cuda.to_device(numpy.ones(1024), stream=stream)
    assert values[512:].copy_to_host(stream=stream).sum() == 512
    assert live("numba") == 8192
    for _ in range(5):
        cuda.device_array(700 * MiB, "u1")
    with pytest.raises(
        cuda.cudadrv.driver.CudaAPIError, match=r"(?s)CUDA_ERROR_OUT_OF_MEMORY.*numba"
    ):
        cuda.device_array(2048 * MiB, "u1")
    assert 900 * MiB < cuda.current_context().get_memory_info().free <= 1024 * MiB


@worker("--guard", "off")
def test_without_the_guard_numbas_ipc_names_its_remedy():
    from numba import cuda

    with pytest.raises(moorage.Error, match="--memory plain"):
        cuda.device_array(8).get_ipc_handle()


@worker("--memory", "plain")
def test_numba_empties_the_pool_before_it_closes_the_context():
    import numpy
    from numba import cuda

    _kept = cuda.to_device(numpy.ones(1024))
    cuda.close()
    assert moorage.stats()["held_bytes"] == 0


@worker()
def test_numba_goes_on_after_closing_its_context():
    import numpy
    from numba import cuda

    stale = cuda.to_device(numpy.zeros(1024))
    cuda.close()
    cuda.select_device(0)
    fresh = cuda.to_device(numpy.ones(1024))
    del stale
    cuda.to_device(numpy.zeros(1024))
    assert fresh.copy_to_host().sum() == 1024 and live("numba") == 8192


@worker()
def test_a_numba_kernel_runs_on_the_pools_memory():
    import numpy

    # numba-cuda 0.30 needs it; NumPy 2.5 lacks it.
    numpy.__dict__.setdefault("row_stack", numpy.vstack)
    from numba import cuda

    @cuda.jit
    def double(values):
        values[cuda.grid(1)] *= 2

    values = cuda.to_device(numpy.ones(1024))
    double[4, 256](values)
    assert values.copy_to_host().sum() == 2048 and live("numba") == 8192


def sum_from(handle, outbox):
    with handle as array:
        outbox.put(array.copy_to_host().sum())


@pytest.mark.parametrize(
    "memory", [pytest.param(mode, marks=worker("--memory", mode)) for mode in ("device", "plain")]
)
def test_numbas_legacy_ipc_works(memory):
    import multiprocessing

    import numpy
    from numba import cuda

    _first, values = cuda.to_device(numpy.zeros(9)), cuda.to_device(numpy.arange(100))
    context = multiprocessing.get_context("spawn")
    outbox = context.Queue()
    child = context.Process(target=sum_from, args=(values.get_ipc_handle(), outbox))
    child.start()
    assert outbox.get(timeout=60) == 4950
    child.join()


@worker("--pool-limit", "1GiB")
def test_rmm():
    import rmm

    rmm.reinitialize(pool_allocator=True)
    buffer = rmm.DeviceBuffer.to_device(b"moorage")
    assert buffer.tobytes() == b"moorage" and live("rmm") == 512
    with pytest.raises(MemoryError, match=r"(?s)out_of_memory: .*rmm 512 B"):
        rmm.DeviceBuffer(size=2048 * MiB)
    assert rmm.DeviceBuffer(size=MiB, stream=rmm.pylibrmm.stream.Stream()).size == MiB


@worker("--pool-limit", "1GiB")
def test_rmms_stream_ordered_resource_is_in_the_pool():
    import cupy
    import rmm

    decompression_algorithms = 136
    if cupy.cuda.runtime.deviceGetAttribute(decompression_algorithms, 0):
        return  # The driver serves it on such a GPU.
    resource = rmm.mr.CudaAsyncMemoryResource(initial_pool_size=256 * MiB)
    rmm.mr.set_current_device_resource(resource)
    buffer = rmm.DeviceBuffer.to_device(b"moorage")
    assert buffer.tobytes() == b"moorage" and live("librmm.so") == 512
    assert moorage.stats()["held_bytes"] >= 256 * MiB
    with pytest.raises(MemoryError):
        rmm.DeviceBuffer(size=2048 * MiB)


@worker()
def test_rmms_cap_and_log_are_kept(tmp_path):
    import rmm

    log = {"logging": True, "log_file_name": str(tmp_path / "log.csv")}
    rmm.reinitialize(pool_allocator=True, maximum_pool_size="512MiB", **log)
    _kept = rmm.DeviceBuffer(size=400 * MiB)
    assert live("rmm") == 400 * MiB
    with pytest.raises(MemoryError):
        rmm.DeviceBuffer(size=200 * MiB)
    assert rmm.get_log_filenames() == {0: str(tmp_path / "log.dev0.csv")}
    rmm.mr.get_current_device_resource().flush()
    assert f",{400 * MiB}," in (tmp_path / "log.dev0.csv").read_text()


@worker()
def test_rmms_first_resource_frees_after_the_work_of_every_stream():
    import cupy
    import rmm

    busy, result = cupy.cuda.Stream(non_blocking=True), cupy.zeros(64 * MiB, "u1")
    source = cupy.asarray(rmm.DeviceBuffer(size=64 * MiB))
    source.fill(1)
    cupy.cuda.Device().synchronize()
    stall(busy)
    result.data.copy_from_device_async(source.data, source.nbytes, busy)
    del source
    cupy.asarray(rmm.DeviceBuffer(size=64 * MiB)).fill(7)
    busy.synchronize()
    assert int(result.max()) == 1


@worker()
def test_cupy_through_rmm_is_counted_as_cupy_unless_rmm_must_see_it():
    import cupy
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    cupy.cuda.set_allocator(rmm_cupy_allocator)  # As `import cudf` does.
    array = cupy.empty(8 * MiB, "u1")
    assert isinstance(array.data.mem._owner, rmm.DeviceBuffer) and array.device.id == 0
    assert live("cupy") == 8 * MiB and cupy.empty(0).size == 0
    rmm.reinitialize(pool_allocator=True, maximum_pool_size=16 * MiB)
    with pytest.raises(MemoryError):
        cupy.empty(32 * MiB, "u1")


@worker(CXX="false", MOORAGE_CACHE_DIR="/dev/null/cache", off_pool=True)
def test_without_its_bridge_rmm_is_served_by_the_guard():
    import rmm

    buffer = rmm.DeviceBuffer.to_device(b"moorage")
    assert type(rmm.mr.get_current_device_resource()) is rmm.mr.CudaMemoryResource
    assert buffer.tobytes() == b"moorage" and live("rmm") == 512


@worker()
def test_cupy_reads_its_limit_at_the_first_allocation():
    import cupy

    os.environ["CUPY_GPU_MEMORY_LIMIT"] = str(64 * MiB)
    _kept = cupy.empty(48 * MiB, "u1")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to"):
        cupy.empty(48 * MiB, "u1")


@worker()
def test_cupys_limit_holds_for_an_allocator_that_was_put_aside():
    import cupy

    default = cupy.cuda.get_allocator()
    cupy.empty(1)
    cupy.cuda.set_allocator(None)
    cupy.get_default_memory_pool().set_limit(size=64 * MiB)
    cupy.empty(128 * MiB, "u1")
    cupy.cuda.set_allocator(default)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to"):
        cupy.empty(128 * MiB, "u1")


@worker()
def test_a_first_allocation_leaves_the_context_current_for_driver_calls():
    import ctypes

    import cupy
    import rmm
    import torch

    driver, kept = ctypes.CDLL("libcuda.so.1"), []

    def synchronize_after(allocate):
        kept.append(allocate())
        return driver.cuCtxSynchronize()

    for allocate in (
        lambda: cupy.empty(64 * MiB, "u1"),
        lambda: torch.empty(64 * MiB, dtype=torch.uint8, device="cuda"),
        lambda: rmm.DeviceBuffer(size=64 * MiB),
    ):
        with ThreadPoolExecutor(1) as new_thread:
            assert new_thread.submit(synchronize_after, allocate).result() == 0


@worker()
def test_buffers_cross_libraries_with_no_copy():
    import cupy
    import jax
    import rmm
    import torch
    from numba import cuda

    tensor = torch.arange(1024, device="cuda", dtype=torch.float32)
    array = cupy.from_dlpack(tensor)
    assert (
        array.data.ptr == cuda.as_cuda_array(array).device_ctypes_pointer.value == tensor.data_ptr()
    )
    assert jax.dlpack.from_dlpack(tensor).unsafe_buffer_pointer() == tensor.data_ptr()
    for buffer in (rmm.DeviceBuffer(size=64), moorage.Buffer(64), cuda.device_array(64, "u1")):
        torch.as_tensor(buffer, device="cuda").fill_(3)
        assert int(cupy.asarray(buffer).sum()) == 192
    del tensor
    torch.zeros(1024, device="cuda")
    assert float(array.sum()) == 1023 * 512


@pytest.mark.whole_gpu
@worker()
def test_each_library_can_have_what_any_other_has_freed():
    import cupy
    import jax
    import rmm
    import torch
    from numba import cuda

    size = int(0.6 * torch.cuda.mem_get_info()[1]) // MiB * MiB

    def use(buffer):
        array = cupy.asarray(buffer).ravel().view("u4")
        array.fill(1)
        return int(array[-1])

    takers = {
        "torch": lambda: use(torch.empty(size, dtype=torch.uint8, device="cuda")),
        "cupy": lambda: use(cupy.empty(size, "u1")),
        "numba": lambda: use(cuda.device_array(size, "u1")),
        "rmm": lambda: use(rmm.DeviceBuffer(size=size)),
        "jax": lambda: int(jax.numpy.ones((size // MiB, MiB // 4), "uint32")[-1, -1]),
    }
    for first, second in itertools.permutations(takers, 2):
        assert takers[first]() == takers[second]() == 1, (first, second)


LEFTOVERS = """
import os, threading, time
import cupy, rmm, torch
from numba import cuda

def some():
    with cupy.cuda.Stream():
        on_stream = cupy.empty(9)
    return [torch.ones(9, device="cuda"), cupy.ones(9), on_stream, cuda.device_array(9),
            rmm.DeviceBuffer(size=9)]

kept, cycle = some(), some()
cycle.append(cycle)
threading.Thread(target=lambda held: time.sleep(60), args=(some(),), daemon=True).start()
if os.fork() == 0:
    del kept[3], kept[:2]  # The other two make CUDA calls of their own as they go.
    os._exit(0)
assert os.wait()[1] == 0
"""


def test_objects_alive_at_exit_or_in_a_fork_are_harmless():
    command = [
        "moorage",
        "run",
        "--workers",
        "1",
        "--",
        sys.executable,
        "-Wignore",
        "-c",
        LEFTOVERS,
    ]

    def run(_):
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        return done.returncode, done.stderr

    with ThreadPoolExecutor(7) as threads:
        for status, messages in threads.map(run, range(20)):
            assert status == 0 and not messages, messages


def test_without_hmm_system_memory_is_refused_and_auto_runs():
    if moorage.plan(memory="auto")["workers"][0]["pool"]["memory"] != "overflow":
        pytest.skip("this GPU can use system memory")
    program = ["--", sys.executable, "-c", "import cupy; print(int(cupy.arange(5).sum()))"]
    auto, system = (
        subprocess.run(["moorage", "run", "--memory", mode, *program], capture_output=True)
        for mode in ("auto", "system")
    )
    assert auto.stdout.split()[-1:] == [b"10"], auto.stderr
    assert system.returncode == 2 and b"HMM" in system.stderr and b"auto" in system.stderr


@pytest.mark.parametrize("default_stream", ["legacy", "per-thread"])
def test_the_thrust_example(tmp_path, default_stream):
    home = Path(moorage.__file__).parent
    configure = ["cmake", "-GNinja", ROOT / "examples/thrust", f"-Dmoorage_ROOT={home}"]
    configure.append(f"-DCMAKE_CUDA_FLAGS=--default-stream={default_stream}")
    for command in ([*configure, "-DCMAKE_CUDA_ARCHITECTURES=native"], ["cmake", "--build", "."]):
        subprocess.run(command, cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "sort"], capture_output=True, text=True, check=True)
    assert "sorted: yes" in done.stdout and "live: 0 MiB" in done.stdout
