"""Programs map their own pages, in the ways of vLLM, PyTorch's expandable segments and kvcached.

Right: those pages keep to the limit, page, take turns, and survive graph edits, forks and sleeps
beside other threads' calls.
"""

import ctypes
import os
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from common import OUT_OF_MEMORY, PATIENCE, GiB, Gpu, MiB, check, expect, listen, say

ZERO = c_uint64(0)
KERNEL = """
const void* moorage_sim_read(unsigned long address, unsigned long bytes);
void read_all(const unsigned long* a) { moorage_sim_read(a[0], a[1]); }
"""


class Mapper(Gpu):
    def reserve(self, size):
        address = c_uint64()
        self.call("cuMemAddressReserve", byref(address), c_size_t(size), ZERO, ZERO, ZERO)
        return address.value

    def create(self, size, types=0):
        """None if memory is short."""
        handle, properties = c_uint64(), (c_int * 8)(1, types, 1, 0)
        result = self.cuda.cuMemCreate(byref(handle), c_size_t(size), properties, ZERO)
        expect(result in (0, OUT_OF_MEMORY), f"cuMemCreate gave error {result}")
        return None if result else handle

    def map(self, address, size, handle):
        self.call("cuMemMap", c_uint64(address), c_size_t(size), ZERO, handle, ZERO)
        self.call("cuMemSetAccess", c_uint64(address), c_size_t(size), (c_int * 3)(1, 0, 3), 1)

    def buffer(self, size, value, address=None, types=0):
        """As llama.cpp does, it releases the handle at once. None if memory is short."""
        if not (handle := self.create(size, types)):
            return None
        address = address or self.reserve(size)
        self.map(address, size, handle)
        self.call("cuMemRelease", handle)
        self.fill(address, value)
        return address

    def unmap(self, address, size):
        self.call("cuCtxSynchronize")
        self.call("cuMemUnmap", c_uint64(address), c_size_t(size))

    def function(self, library):
        """One for all launches, since the pager learns what each function costs."""
        found, body = c_void_p(), ctypes.CDLL(library).read_all
        self.call("moorage_sim_function", body, (c_size_t * 2)(8, 8), c_size_t(2), byref(found))
        return found

    def read_all(self, function, address, size):
        values = [c_uint64(address), c_uint64(size)]
        pointers = (c_void_p * 2)(*map(ctypes.addressof, values))
        self.call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, pointers, None)
        self.call("cuCtxSynchronize")

    def on_gpu(self):
        self.cuda.moorage_sim_device_bytes.restype = c_uint64
        return self.cuda.moorage_sim_device_bytes(0)


def stats():
    import moorage

    return moorage.stats(0)


def keeps_to_its_limit():
    """Of 1 GiB."""
    import moorage

    gpu = Mapper()
    moorage.Buffer(768 * MiB).free()
    first = gpu.buffer(512 * MiB, 1)
    expect(first and gpu.buffer(384 * MiB, 2), "the pool's free pages did not make way")
    expect(stats()["live_bytes"] == 896 * MiB and not stats()["outside"], f"figures: {stats()}")
    expect(gpu.free_bytes() == 128 * MiB, f"{gpu.free_bytes() // MiB} MiB are said to be free")
    expect(not gpu.create(256 * MiB) and not gpu.try_allocate(256 * MiB), "it passed its limit")
    gpu.unmap(first, 512 * MiB)
    expect(gpu.on_gpu() == 384 * MiB, "the memory did not go back at once")
    expect(gpu.create(256 * MiB) and gpu.try_allocate(256 * MiB), "freeing made no room")
    return "kept to its limit"


def keeps_to_its_gpu_size():
    """Of 1 GiB."""
    gpu = Mapper()
    expect(gpu.buffer(768 * MiB, 1) and not gpu.create(512 * MiB), "the size was not kept")
    expect(gpu.free_bytes() == 256 * MiB, f"{gpu.free_bytes() // MiB} MiB are said to be free")
    return "kept to its size"


def pages_in_what_it_uses(kernels):
    """Two buffers of 192 MiB under a limit of 256, one whole and one in handles of 16 MiB."""
    gpu, size, step = Mapper(), 192 * MiB, 16 * MiB
    whole, grown = gpu.buffer(size, 1, types=1), gpu.reserve(size)
    for offset in range(0, size, step):
        gpu.buffer(step, 2, grown + offset)
    function = gpu.function(kernels)
    for source, value in ((grown, 2), (whole, 1), (grown, 2)):
        before = stats()["paged_in_bytes"]
        deadline = time.monotonic() + PATIENCE / 2
        while stats()["paged_in_bytes"] - before < 96 * MiB:
            expect(time.monotonic() < deadline, f"its pages stayed on the host: {stats()}")
            gpu.read_all(function, source, size)
        expect(gpu.read(source) == value and gpu.on_gpu() <= 256 * MiB, f"wrong: {stats()}")
    return "paged"


def edits_a_graph():
    """The node is made while its ends are on the GPU, and changed when the limit keeps them off."""
    import moorage

    gpu = Mapper()
    first, second, target = (gpu.buffer(64 * MiB, value) for value in (1, 2, 3))
    graph, node, executable = c_void_p(), c_void_p(), c_void_p()

    def copy_from(source):
        words = (c_uint64 * 25)()  # CUDA_MEMCPY3D, of one byte between unified addresses.
        words[4], words[6], words[15], words[17], words[22:] = 4, source, 4, target, (1, 1, 1)
        return words

    gpu.call("cuGraphCreate", byref(graph), 0)
    gpu.call("cuGraphAddMemcpyNode", byref(node), graph, None, ZERO, copy_from(first), gpu.context)
    gpu.call("cuGraphInstantiateWithFlags", byref(executable), graph, ZERO)
    moorage.set_limit("2MiB", memory="overflow")
    expect(gpu.on_gpu() == 0, "the limit moved nothing")
    gpu.call("cuGraphExecMemcpyNodeSetParams", executable, node, copy_from(second), gpu.context)
    gpu.call("cuGraphLaunch", executable, None)
    expect([gpu.read(one) for one in (first, second, target)] == [1, 2, 2], "the copy is wrong")
    return "edited its graph"


def sleeps_beside_its_calls():
    """As kvcached, it has one page of zeros at all its unused addresses."""
    import moorage

    gpu, page, count = Mapper(), 2 * MiB, 100
    base, zeros = gpu.reserve(count * page), gpu.create(page)
    for number in range(count):
        gpu.map(base + number * page, page, zeros)
    gpu.fill(base, 0)
    kept, faults, rounds = gpu.buffer(70 * MiB, 9), [], 0

    def churn(first):
        gpu.call("cuCtxSetCurrent", gpu.context)
        kind, turn = c_int(), 0
        try:
            while rounds < 30:
                turn += 1
                address = base + (first + turn % 4) * page
                gpu.unmap(address, page)
                gpu.buffer(page, 1 + turn % 255, address)
                gpu.call("cuPointerGetAttribute", byref(kind), 2, c_uint64(kept + 40 * MiB))
                expect((kind.value, gpu.read(address)) == (2, 1 + turn % 255), "a wrong answer")
        except Exception as fault:
            faults.append(fault)

    threads = [threading.Thread(target=churn, args=(first,), daemon=True) for first in (0, 4)]
    for thread in threads:
        thread.start()
    for rounds in range(1, 31):  # noqa: B007 - the threads read it.
        moorage.sleep()
    for thread in threads:
        thread.join()
    expect(not faults, f"{faults}")
    moorage.sleep()
    expect(gpu.on_gpu() == page, f"sleep left {gpu.on_gpu() // MiB} MiB")
    if (child := os.fork()) == 0:
        os._exit(gpu.cuda.cuMemRelease(zeros))
    expect(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3, "a forked child was answered")
    expect((gpu.read(kept), gpu.read(base + 50 * page)) == (9, 0), "the data changed")
    return "slept beside its calls"


def serves(value):
    gpu = Mapper()
    gpu.cuda.moorage_sim_set_capacity(0, c_uint64(8 * GiB))
    caches = [gpu.buffer(GiB, int(value)) for _ in range(5)]
    say("ready")
    while listen():
        values = {gpu.read(cache) for cache in caches}
        say(f"{values} {gpu.on_gpu() // GiB}")


def takes_turns(machine):
    flags = ("--memory", "overflow")
    servers = []
    for value in (1, 2):
        servers.append(machine.start(serves, value, wrap=flags))
        expect(servers[-1].hear() == "ready", "a server did not start")
    for value, server in [*enumerate(servers, 1)] * 2:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            server.tell()
            values, on_gpu = server.hear().split()
            expect(values == f"{{{value}}}", f"server {value} read {values}")
            if on_gpu == "5":
                break
        expect(on_gpu == "5", f"server {value} has {on_gpu} of its 5 GiB on the GPU")
    return "took turns"


def scenario(machine):
    paging = [("--memory", mode, "--pool-limit", "256MiB") for mode in ("overflow", "paged")]
    kernels = machine.compile("kernel.so", KERNEL)
    said = [
        machine.start(keeps_to_its_limit, wrap=("--pool-limit", "1GiB")).finish(),
        machine.start(keeps_to_its_gpu_size, wrap=("--gpu-size", "1GiB")).finish(),
        *(machine.start(pages_in_what_it_uses, kernels, wrap=way).finish() for way in paging),
        machine.start(edits_a_graph).finish(),
        machine.start(sleeps_beside_its_calls).finish(),
        takes_turns(machine),
    ]
    return ", ".join(said)


check(scenario, alone=False)
