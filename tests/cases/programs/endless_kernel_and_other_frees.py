"""Beside a persistent kernel, a program gives up most of the GPU in ways that name no stream which
could be marked, and then wants that memory again.

Right: it gets it. The kernel never used that memory.
"""

import ctypes
import threading
from ctypes import c_void_p

from common import GiB, Gpu, MiB, check

LEGACY, PER_THREAD = c_void_p(1), c_void_p(2)


def filled(gpu, size, stream):
    block = gpu.allocate(size, stream)
    gpu.fill(block, 1, stream=stream)
    gpu.call("cuStreamSynchronize", stream)
    return block


def after_its_stream_has_ended(gpu):
    stream = gpu.stream()
    block = filled(gpu, 50 * GiB, stream)
    gpu.call("cuStreamDestroy_v2", stream)
    gpu.free(block)


def from_the_default_stream(gpu):
    gpu.free(filled(gpu, 50 * GiB, LEGACY))


def from_its_threads_stream(gpu):
    gpu.free(filled(gpu, 50 * GiB, PER_THREAD))


def from_another_threads_stream(gpu):
    def work():
        gpu.call("cuCtxSetCurrent", gpu.context)
        blocks.append(filled(gpu, 50 * GiB, PER_THREAD))

    blocks = []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    gpu.free(blocks[0])


def from_many_streams(gpu):
    for block in [filled(gpu, 500 * MiB, gpu.stream()) for _ in range(100)]:
        gpu.free(block)


def in_small_blocks_on_the_default_stream(gpu):
    for block in [filled(gpu, 64 * MiB, LEGACY) for _ in range(64)]:
        gpu.free(block, LEGACY)
    gpu.call("cuStreamSynchronize", LEGACY)


WAYS = (
    after_its_stream_has_ended,
    from_the_default_stream,
    from_its_threads_stream,
    from_another_threads_stream,
    from_many_streams,
    in_small_blocks_on_the_default_stream,
)


def program(kernels):
    gpu, stop = Gpu(), ctypes.c_bool()
    other = gpu.stream()
    gpu.launch(kernels, "run_for", gpu.stream(), 3_600_000, ctypes.addressof(stop))
    nearly_all = gpu.free_bytes() - 2 * GiB
    for give_up in WAYS:
        give_up(gpu)
        gpu.free(filled(gpu, nearly_all, other), other)
        gpu.call("cuStreamSynchronize", other)
    stop.value = True
    gpu.call("cuCtxSynchronize")
    return "the memory could be had again each time"


check(lambda machine: machine.start(program, machine.kernels()).finish())
