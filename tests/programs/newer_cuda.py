"""What a tenant does with a CUDA after 13.0. It runs among the names of tenant.py."""

# ruff: noqa: F821

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p


def look_up(name, version):
    found = c_void_p()
    call("cuGetProcAddress_v2", name.encode(), byref(found), version, c_uint64(0), None)
    return ctypes.CFUNCTYPE(ctypes.c_int)(found.value)


def on_gpu():
    return driver.moorage_sim_device_bytes(0) // MiB


def copy_with(function, source, *rest):
    """Copy a block over a new one of its size while asleep. Gives whether that woke the pool."""
    size, seed = blocks[source]
    target = take(size / MiB)
    moorage.sleep()
    assert on_gpu() == 0
    assert function(c_uint64(target), c_uint64(source), c_size_t(size), *rest) == 0
    has_woken = on_gpu() > 0
    call("cuCtxSynchronize")
    blocks[target] = size, seed
    check()
    return has_woken


def copy_3d(target, source, size):
    """In two layers of two rows."""
    ends = [(1, address.value, 0, 0, 0) for address in (source, target)]
    copy = (c_uint64 * 14)(*ends[0], *ends[1], size.value // 4, 2, 2, 1)
    return look_up("cuMemcpy3DWithAttributesAsync", 13020)(copy, c_uint64(0), None)


def fabric_copy(target, source, size):
    copy = (c_uint64 * 8)(1, source.value, 0, 1, target.value, 0, size.value, 0)
    return look_up("cuFabricCpyBatchAsync", 13050)(c_size_t(1), copy, c_uint64(0), new_stream())


def start_real_runtime(path):
    """It looks up all that it knows, and then stops at the driver's private interface."""
    ctypes.CDLL(path).cudaGetDeviceCount(byref(ctypes.c_int()))


def bindings_copy(target, source, size):
    from cuda.bindings import driver as bound

    how = bound.CUmemcpyAttributes()
    how.srcAccessOrder = bound.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    return bound.cuMemcpyWithAttributesAsync(target.value, source.value, size.value, how, 0)[0]


def start_real_bindings():
    from cuda.bindings import driver as bound

    return bound.cuDriverGetVersion()[1]
