"""A program opens another's block of 50 GiB, and ends its context without closing the block: first
a created context, and then the primary one. Each time the exporter frees the block, and allocates
as much again.

Right: that fits, since the block was closed with the context.
"""

from ctypes import byref

from common import GiB, Gpu, check, listen, say


def exporter():
    gpu = Gpu()
    for _ in range(3):
        block = gpu.allocate(50 * GiB)
        say(gpu.export(block))
        listen()
        gpu.free(block)
    return "the memory came back both times"


def importer():
    gpu = Gpu(own_context=True)
    gpu.open(listen())
    gpu.call("cuCtxDestroy_v2", gpu.context)
    say("destroyed")
    gpu.call("cuDevicePrimaryCtxRetain", byref(gpu.context), 0)
    gpu.call("cuCtxSetCurrent", gpu.context)
    gpu.open(listen())
    gpu.call("cuDevicePrimaryCtxRelease_v2", 0)
    say("released")
    listen()


def scenario(machine):
    owner, user = machine.start(exporter), machine.start(importer)
    for _ in range(2):
        user.tell(owner.hear())
        user.hear()
        owner.tell()
    owner.hear()
    return owner.finish()


check(scenario)
