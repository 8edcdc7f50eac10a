"""A process exports blocks beside a kernel that runs a while, and beside one that waits for it.

Right: each export returns, and the block can be opened. The first shows no private block, and the
second none that is allocated later.
"""

import ctypes

from common import Gpu, MiB, check, expect, listen, say

SIZE = 2 * MiB
PRIVATE = 77


def exporter(kernels):
    gpu, flag = Gpu(), ctypes.c_char()
    side, other = gpu.stream(), gpu.stream()

    def take(value, size=SIZE):
        block = gpu.allocate(size)
        gpu.fill(block, value, size, other)
        gpu.call("cuStreamSynchronize", other)
        return block

    first, _private = take(1), take(PRIVATE)
    gpu.launch(kernels, "run_for", side, 1200, 0)
    say(gpu.export(first))
    _rest_of_page, second = take(0, 12 * MiB), take(1)
    gpu.launch(kernels, "run_for", side, 600_000, ctypes.addressof(flag))
    handle = gpu.export(second)
    _later = take(PRIVATE)
    flag.value = 1
    gpu.call("cuCtxSynchronize")
    say(handle)
    listen()


def importer(kernels, handle):
    gpu = Gpu()
    block, result = gpu.open(handle), gpu.allocate(1)
    expect(gpu.read(block) == 1, "the shared block has the wrong value")
    gpu.launch(kernels, "copy_byte", None, result, block + SIZE)
    if gpu.cuda.cuCtxSynchronize() == 0:
        expect(gpu.read(result) != PRIVATE, "it read a private block")


def scenario(machine):
    kernels = machine.kernels()
    sender = machine.start(exporter, kernels)
    for handle in (sender.hear(), sender.hear()):
        machine.start(importer, kernels, handle).finish()
    return "both exports returned, and showed no private block"


check(scenario)
