"""A process sets memory past the end of a block that it has opened by legacy IPC.

Right: the driver's CUDA_ERROR_INVALID_VALUE, and the block keeps its values.
"""

from ctypes import c_size_t, c_uint64

from common import Gpu, check, expect, listen, say

SIZE = 1000


def exporter():
    gpu = Gpu()
    block = gpu.allocate(SIZE)
    gpu.fill(block, 1, SIZE)
    gpu.call("cuCtxSynchronize")
    say(gpu.export(block))
    listen()


def importer(handle):
    gpu = Gpu()
    block = gpu.open(handle)
    for start, size, right in ((0, SIZE + 1, 1), (SIZE + 8, 1, 1), (1, SIZE - 1, 0)):
        result = gpu.cuda.cuMemsetD8Async(c_uint64(block + start), 9, c_size_t(size), None)
        expect(result == right, f"setting {size} bytes at offset {start} gave {result}")
    expect(gpu.read(block) == 1, "a refused set wrote to the block")


def scenario(machine):
    machine.start(importer, machine.start(exporter).hear()).finish()
    return "only the set within the block was accepted"


check(scenario)
