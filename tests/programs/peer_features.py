"""Prints which features work without moorage: peer_features.py native|rmm."""

import json
import os
import sys

import cupy
import torch
from numba import cuda

MiB = 1 << 20


def use_rmm():
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator
    from rmm.allocators.numba import RMMNumbaManager
    from rmm.allocators.torch import rmm_torch_allocator

    cuda.set_memory_manager(RMMNumbaManager)
    rmm.reinitialize(pool_allocator=True, initial_pool_size=1024 * MiB)
    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    cupy.cuda.set_allocator(rmm_cupy_allocator)


def empty(size=64 * MiB):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


def shares_with_cupy():
    return empty().data_ptr() == cupy.empty(64 * MiB, "u1").data.ptr


def statistics():
    _kept = empty()
    return torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 64 * MiB


def snapshot():
    return len(torch.cuda.memory_snapshot()) > 0


def out_of_memory():
    return raises(torch.OutOfMemoryError, lambda: empty(1 << 42))


def fraction():
    torch.cuda.set_per_process_memory_fraction(0.001)
    try:
        return raises(torch.OutOfMemoryError, lambda: empty(900 * MiB))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def record_stream():
    block, side = empty(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
    block.record_stream(side)
    address = block.data_ptr()
    del block
    return empty().data_ptr() != address


def cudnn_benchmark():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        return torch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(2, 8, 32, 32, device="cuda")).is_cuda


def sharing():
    return empty().untyped_storage()._share_cuda_() is not None


def cupy_default_pool():
    _kept = cupy.empty(MiB, "u1")
    return cupy.get_default_memory_pool().used_bytes() == MiB


def cupy_out_of_memory():
    return raises(cupy.cuda.memory.OutOfMemoryError, lambda: cupy.empty(1 << 42, "u1"))


def numba_memory_info():
    return cuda.current_context().get_memory_info().free > 0


def numba_ipc():
    return cuda.device_array(8).get_ipc_handle() is not None


def works(feature):
    try:
        return bool(feature())
    except Exception as error:
        print(feature.__name__, repr(error)[:200], file=sys.stderr)
        return False


if sys.argv[1] == "rmm":
    use_rmm()
features = [shares_with_cupy, statistics, snapshot, fraction, record_stream]
features += [cudnn_benchmark, sharing, cupy_default_pool, numba_memory_info, numba_ipc]
features += [out_of_memory, cupy_out_of_memory]
print(json.dumps({feature.__name__: works(feature) for feature in features}), flush=True)
os._exit(0)  # The tensor that was shared has no receiver to wait for.
