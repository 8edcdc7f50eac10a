"""A program has only contexts from cuCtxCreate. Each ends after the next has begun, and a
stream-ordered block outlives them all. Wrapped, it has a limit, and is put to sleep in each.

Right: the primary context is never open, the limit holds, and the block keeps its value.
"""

import os
from ctypes import byref, c_int, c_uint, c_void_p

from common import GiB, Gpu, MiB, check, expect, listen, say


def program():
    gpu = Gpu(own_context=True)
    block = gpu.allocate(100 * MiB, gpu.stream())
    gpu.call("cuCtxSynchronize")
    for value in range(1, 4):
        gpu.fill(block, value)
        gpu.fill(gpu.allocate(200 * MiB), 99)
        is_limited = gpu.try_allocate(2 * GiB) is None
        expect(is_limited == bool(os.environ["CASE_IS_WRAPPED"]), "the limit did not hold")
        say(os.getpid())
        listen()
        old, gpu.context = gpu.context, c_void_p()
        gpu.call("cuCtxCreate_v2", byref(gpu.context), 0, 0)
        gpu.call("cuCtxDestroy_v2", old)
        expect(gpu.read(block) == value, "the block lost its value")
        is_open = c_int()
        gpu.call("cuDevicePrimaryCtxGetState", 0, byref(c_uint()), byref(is_open))
        expect(not is_open.value, "the primary context is open")
    expect(gpu.cuda.cuDevicePrimaryCtxRelease_v2(0) != 0, "a surplus release succeeded")
    return "the primary context stayed closed"


def scenario(machine):
    running = machine.start(program, wrap=["--pool-limit", "1GiB"])
    for _ in range(3):
        pid = running.hear()
        if machine.wrapped:
            machine.moorage("sleep", pid).finish()
        running.tell()
    return running.finish()


check(scenario)
