"""A process prepares blocks for a network card, as UCX and libfabric do, and then exports one.

Right: as with the driver's handle, a kernel of the importer that reads before or after the block
does not find the data of the exporter's other blocks.
"""

from ctypes import byref, c_uint, c_uint64

from common import Gpu, MiB, check, expect, listen, say

SIZE = 2 * MiB
PRIVATE = 77
SYNC_MEMOPS = 6


def exporter(which):
    gpu = Gpu()
    blocks = [gpu.allocate(SIZE) for _ in range(5)]
    for block in blocks:
        gpu.fill(block, 1 if block == blocks[2] else PRIVATE, SIZE)
    gpu.call("cuPointerSetAttribute", byref(c_uint(1)), SYNC_MEMOPS, c_uint64(blocks[int(which)]))
    gpu.call("cuCtxSynchronize")
    say(gpu.export(blocks[2]))
    listen()


def importer(kernels, handle, offset):
    gpu = Gpu()
    block, result = gpu.open(handle), gpu.allocate(1)
    expect(gpu.read(block) == 1, "the shared block has the wrong value")
    gpu.launch(kernels, "copy_byte", None, result, block + int(offset))
    if gpu.cuda.cuCtxSynchronize() == 0:
        expect(gpu.read(result) != PRIVATE, f"it read a private block at offset {offset}")


def scenario(machine):
    kernels = machine.kernels()
    for pinned, offset in ((2, SIZE), (0, -1)):  # The block itself, then a neighbour.
        machine.start(importer, kernels, machine.start(exporter, pinned).hear(), offset).finish()
    return "the importer reached only the shared block"


check(scenario)
