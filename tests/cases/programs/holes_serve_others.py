"""A program frees every other block of 14 MiB on a full GPU. The driver's pages are 2 MiB.

Right: the memory counts as free, and serves the program's own pages and another program.
"""

import ctypes

from common import GiB, Gpu, MiB, check, expect, gib, listen, say

SIZE = 14 * MiB


def fragmenter():
    gpu = Gpu()
    gpu.allocate(gpu.free_bytes() - 5 * GiB)
    blocks = [gpu.allocate(SIZE) for _ in range(4 * GiB // SIZE)]
    for block in blocks:
        gpu.fill(block, 7)
    for block in blocks[::2]:
        gpu.free(block)
    expect(gpu.free_bytes() > 2900 * MiB, f"only {gib(gpu.free_bytes())} seem free")
    handle, on_first_gpu = ctypes.c_uint64(), (ctypes.c_int * 8)(1, 0, 1, 0)
    size = ctypes.c_size_t(1200 * MiB)
    gpu.call("cuMemCreate", ctypes.byref(handle), size, on_first_gpu, ctypes.c_uint64(0))
    gpu.call("cuMemRelease", handle)
    say("freed")
    listen()
    expect({gpu.read(block) for block in blocks[1::2]} == {7}, "its blocks changed")
    return "the holes served both"


def newcomer():
    Gpu().allocate(1800 * MiB)


def scenario(machine):
    first = machine.start(fragmenter)
    first.hear()
    machine.start(newcomer).finish()
    first.tell()
    return first.finish()


check(scenario)
