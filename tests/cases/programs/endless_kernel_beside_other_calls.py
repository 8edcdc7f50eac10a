"""A persistent kernel runs while a stream allocates and frees 50 GiB with the stream-ordered calls,
again and again. In between, the program wants that memory in other ways.

Right: each call returns with what it asked for, in every memory mode that does not manage pages.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from common import GiB, Gpu, check, expect, gib, say


def program(kernels):
    gpu = Gpu()
    persistent, stream = gpu.stream(), gpu.stream()
    stop = ctypes.c_bool()
    gpu.launch(kernels, "run_for", persistent, 3_600_000, ctypes.addressof(stop))
    mempool, everything = c_void_p(), c_uint64(2**64 - 1)
    gpu.call("cuDeviceGetDefaultMemPool", byref(mempool), 0)
    gpu.call("cuMemPoolSetAttribute", mempool, 4, byref(everything))  # The release threshold.

    def use(size, on):
        block = gpu.allocate(size, on)
        gpu.fill(block, 1, stream=on)
        gpu.free(block, on)
        gpu.call("cuStreamSynchronize", on)

    say("a larger block on another stream")
    use(50 * GiB, stream)
    use(60 * GiB, gpu.stream())

    say("a trim")
    gpu.call("cuMemPoolTrimTo", mempool, c_size_t(0))
    expect(gpu.free_bytes() > 70 * GiB, f"only {gib(gpu.free_bytes())} are free")

    say("pages of its own")
    use(50 * GiB, stream)
    pages = c_uint64()
    gpu.call("cuMemCreate", byref(pages), c_size_t(50 * GiB), (c_int * 8)(1, 0, 1, 0), c_uint64(0))
    gpu.call("cuMemRelease", pages)

    say("cuMemAlloc")
    use(50 * GiB, stream)
    gpu.allocate(50 * GiB)

    stop.value = True
    gpu.call("cuCtxSynchronize")
    return "every call returned"


def scenario(machine):
    kernels = machine.kernels()
    modes = ("device", "plain", "overflow") if machine.wrapped else ("device",)
    for mode in modes:
        seen = machine.start(program, kernels, wrap=("--memory", mode)).finish()
    return seen


check(scenario)
