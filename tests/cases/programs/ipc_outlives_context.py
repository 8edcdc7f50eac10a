"""An exporter's context ends, by a reset or by its destruction, while an importer has a block open.

Right: the importer keeps seeing the old value, whatever the exporter allocates afterwards.
"""

from common import Gpu, MiB, check, expect, listen, say

SIZE = 6 * MiB


def exporter(ending):
    gpu = Gpu(own_context=ending == "destroy")
    shared = gpu.allocate(SIZE)
    gpu.fill(shared, 42)
    gpu.call("cuCtxSynchronize")
    say(gpu.export(shared))
    listen()
    if ending == "destroy":
        gpu.call("cuCtxDestroy_v2", gpu.context)
    else:
        gpu.call("cuDevicePrimaryCtxReset_v2", 0)
    gpu = Gpu()
    for _ in range(8):
        gpu.fill(gpu.allocate(SIZE), 1, SIZE)
    gpu.call("cuCtxSynchronize")
    say("ended")
    listen()


def importer(handle):
    gpu = Gpu()
    block = gpu.open(handle)
    say("opened")
    listen()
    expect(gpu.read(block) == 42, "the shared block changed")


def scenario(machine):
    for ending in ("reset", "destroy"):
        sender = machine.start(exporter, ending)
        receiver = machine.start(importer, sender.hear())
        receiver.hear()
        sender.tell()
        sender.hear()
        receiver.tell()
        receiver.finish()
    return "the importer kept the old value"


check(scenario)
