"""A kernel in a created context runs until the host tells it to stop. Before it does, the program
resets the primary context, releases it, and ends other contexts, each with a block in it. One of
them is attached to, and ends as PyCUDA's do, with cuCtxDetach.

Right: no call waits for the kernel, and each context's memory can be had again.
"""

import ctypes
import time
from ctypes import byref, c_void_p

from common import GiB, Gpu, check, expect

KERNEL_SECONDS = 15


def program(kernels):
    gpu, stop, other = Gpu(own_context=True), ctypes.c_char(0), c_void_p()
    kept = gpu.allocate(GiB)
    gpu.fill(kept, 42)
    began = time.monotonic()
    gpu.launch(kernels, "run_for", gpu.stream(), KERNEL_SECONDS * 1000, ctypes.addressof(stop))
    for ending in "cuDevicePrimaryCtxReset_v2", "cuDevicePrimaryCtxRelease_v2":
        gpu.call("cuDevicePrimaryCtxRetain", byref(other), 0)
        gpu.call("cuCtxSetCurrent", other)
        gpu.fill(gpu.allocate(50 * GiB), 1)
        gpu.call(ending, 0)
        gpu.cuda.cuDevicePrimaryCtxRelease_v2(0)
    for ending in "cuCtxDestroy_v2", "cuCtxDetach", "cuCtxDestroy_v2":
        gpu.call("cuCtxCreate_v2", byref(other), 0, 0)
        block = gpu.allocate(50 * GiB)
        gpu.fill(block, 2)
        gpu.call("cuCtxAttach", byref(other), 0)
        gpu.call("cuCtxDetach", other)
        expect(gpu.read(block) == 2, "a context that had a user left lost its block")
        gpu.call(ending, other)
    expect(time.monotonic() - began < KERNEL_SECONDS, "a call waited for the kernel")
    stop.value = b"\1"
    gpu.call("cuCtxSetCurrent", gpu.context)
    gpu.call("cuCtxSynchronize")
    expect(gpu.read(kept) == 42, "the running context lost its block")
    return "five contexts ended beside the kernel"


check(lambda machine: machine.start(program, machine.kernels()).finish())
