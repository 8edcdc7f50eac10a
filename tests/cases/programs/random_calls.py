"""A program makes seeded random calls from three threads: it retains, releases, resets, creates and
destroys contexts, makes streams, allocates and frees, exports blocks to a second process, and sets
and copies memory with right and wrong sizes.

Right: every status and every byte is the same as alone.

No call is undefined on a real driver, and no result depends on an address. CASE_SEEDS (such as
"7 8 9") and CASE_STEPS choose other runs.
"""

import ctypes
import os
import random
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from itertools import zip_longest

from common import ON_GPU, Gpu, IpcHandle, KiB, MiB, check, expect, listen, say

SEEDS = os.environ.get("CASE_SEEDS", "1 2").split()
STEPS = int(os.environ.get("CASE_STEPS", 500 if ON_GPU else 1200))
HOST, DEVICE = 1, 2
OWNER = 1  # CU_POINTER_ATTRIBUTE_CONTEXT
PRIMARY = "primary"
LARGEST = 5 * MiB
SCHEDULING_FLAGS = (0, 1, 2, 4)


def end_fields(end, *names):
    kinds = {"MemoryType": c_int, "Host": c_void_p, "Device": c_uint64, "Array": c_void_p}
    return [(end + name, kinds.get(name, c_size_t)) for name in names]


class Copy2D(ctypes.Structure):
    END = ("XInBytes", "Y", "MemoryType", "Host", "Device", "Array", "Pitch")
    _fields_ = end_fields("src", *END) + end_fields("dst", *END) + end_fields("", "Width", "Height")


class Copy3D(ctypes.Structure):
    END = ("XInBytes", "Y", "Z", "LOD", *Copy2D.END[2:-1], "Reserved", "Pitch", "Height")
    SHAPE = ("Width", "Height", "Depth")
    _fields_ = end_fields("src", *END) + end_fields("dst", *END) + end_fields("", *SHAPE)


def digest(cuda, address, size):
    buffer = ctypes.create_string_buffer(size)
    return cuda.cuMemcpyDtoH_v2(buffer, c_uint64(address), c_size_t(size)), zlib.crc32(buffer)


def importer():
    """Opens, reads, writes and closes the blocks that it is told of."""
    gpu, opened = Gpu(), {}
    cuda = gpu.cuda
    while words := listen().split():
        verb, name = words[:2]
        if verb == "open":
            address = c_uint64()
            handle = IpcHandle.from_buffer_copy(bytes.fromhex(words[2]))
            result = cuda.cuIpcOpenMemHandle_v2(byref(address), handle, 1)
            opened[name] = address.value
        elif verb == "read":
            result = digest(cuda, opened[name], int(words[2]))
        elif verb == "write":
            size = c_size_t(int(words[2]))
            result = cuda.cuMemsetD8Async(c_uint64(opened[name]), 77, size, None)
            gpu.call("cuCtxSynchronize")
        else:
            result = cuda.cuIpcCloseMemHandle(c_uint64(opened.pop(name)))
        say(result)


@dataclass(eq=False)
class Block:
    name: int
    address: int
    size: int
    owner: str | None  # Its context; none if it is stream-ordered.
    queue: tuple | None = None  # The context and stream that may have unfinished work on it.
    is_shared: bool = False


class Program:
    def __init__(self, seed):
        self.random, self.cuda = random.Random(seed), ctypes.CDLL("libcuda.so.1")
        expect(self.cuda.cuInit(0) == 0, "CUDA did not start")
        self.threads = [ThreadPoolExecutor(1) for _ in range(3)]
        self.handles, self.open = {}, []  # Contexts by name, and the names of the open ones.
        self.references, self.streams, self.blocks, self.step = 0, [], [], 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.peer = subprocess.Popen([sys.executable, sys.argv[0], "importer"], **pipes)

    # ---- What the steps share

    def name_of(self, handle):
        names = [name for name, known in self.handles.items() if known == handle]
        return names[0] if names else handle and "unknown"

    def current(self):
        handle = c_void_p()
        self.cuda.cuCtxGetCurrent(byref(handle))
        return self.name_of(handle.value)

    def primary_state(self):
        flags, is_open = c_uint(), c_int()
        self.cuda.cuDevicePrimaryCtxGetState(0, byref(flags), byref(is_open))
        return flags.value, is_open.value

    def inside(self, context, function, *arguments):
        self.cuda.cuCtxPushCurrent_v2(c_void_p(self.handles[context]))
        result = function(*arguments)
        self.cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
        return result

    def ask_peer(self, *words):
        print(*words, file=self.peer.stdin, flush=True)
        return self.peer.stdout.readline().strip()

    def any_queue(self):
        """The current context, with its null stream or another."""
        context = self.current()
        return self.random.choice([(context, None), *(q for q in self.streams if q[0] == context)])

    def order(self, block, queue=None):
        """Makes it safe to use the block on `queue`, or with none anywhere."""
        if block.queue not in (None, queue):
            context, stream = block.queue
            result = self.inside(context, self.cuda.cuStreamSynchronize, c_void_p(stream))
            expect(result == 0, f"waiting for a stream gave error {result}")
        block.queue = queue if queue and queue[0] in self.open else None

    def unshare(self, block):
        if block.is_shared:
            block.is_shared = False
            expect(self.ask_peer("close", block.name) == "0", "a shared block could not be closed")

    def prepare_end(self, context):
        if context not in self.open:
            return
        self.inside(context, self.cuda.cuCtxSynchronize)
        for block in self.blocks:
            if block.owner == context:
                self.unshare(block)
                self.order(block)
            if block.queue and block.queue[0] == context:
                block.queue = None

    def note_end(self, context):
        self.open = [name for name in self.open if name != context]
        self.streams = [queue for queue in self.streams if queue[0] != context]
        self.blocks = [block for block in self.blocks if block.owner != context]

    def span(self, block):
        """An offset within the block, and a size that one time in four passes its end."""
        offset = self.random.choice([0, self.random.randrange(block.size)]) // 16 * 16
        room, pick = block.size - offset, self.random.choice
        right = pick([room, self.random.randint(1, room)])
        return offset, pick([right, right, right, room + pick([1, 8, 600, 3 * MiB])])

    def host_bytes(self, size):
        pattern = self.random.randbytes(251)
        return ctypes.create_string_buffer((pattern * (size // 251 + 1))[:size], size)

    # ---- Steps on contexts and streams

    def retain(self):
        handle = c_void_p()
        result = self.cuda.cuDevicePrimaryCtxRetain(byref(handle), 0)
        self.handles[PRIMARY] = handle.value
        self.references += 1
        self.open += [PRIMARY] * (PRIMARY not in self.open)
        return result, self.random.random() < 0.7 and self.cuda.cuCtxSetCurrent(handle)

    def release(self):
        """Also when there is nothing to release."""
        self.references = max(self.references - 1, 0)
        if self.references == 0:
            self.prepare_end(PRIMARY)
            self.note_end(PRIMARY)
        return self.cuda.cuDevicePrimaryCtxRelease_v2(0)

    def reset(self):
        self.prepare_end(PRIMARY)
        self.note_end(PRIMARY)
        return self.cuda.cuDevicePrimaryCtxReset_v2(0)

    def set_flags(self):
        return self.cuda.cuDevicePrimaryCtxSetFlags_v2(0, self.random.choice(SCHEDULING_FLAGS))

    def create(self):
        if len(set(self.open) - {PRIMARY}) >= 2:
            return None
        handle, name = c_void_p(), f"created at {self.step}"
        self.cuda.cuCtxSetCurrent(None)  # Each thread's stack holds one context at most.
        result = self.cuda.cuCtxCreate_v2(byref(handle), 0, 0)
        self.handles[name] = handle.value
        self.open.append(name)
        return result

    def destroy(self):
        created = [name for name in self.open if name != PRIMARY]
        if not created:
            return None
        name = self.random.choice(created)
        self.prepare_end(name)
        self.note_end(name)
        for thread in set(self.threads) - {self.thread}:
            thread.submit(
                lambda: self.current() == name and self.cuda.cuCtxSetCurrent(None)
            ).result()
        return self.cuda.cuCtxDestroy_v2(c_void_p(self.handles.pop(name)))

    def switch(self):
        name = self.random.choice([None, *self.open * 6])
        return self.cuda.cuCtxSetCurrent(c_void_p(self.handles.get(name)))

    def make_stream(self):
        stream = c_void_p()
        result = self.cuda.cuStreamCreate(byref(stream), self.random.randrange(2))
        self.streams += [(self.current(), stream.value)] * (result == 0)
        return result

    def end_stream(self):
        if not self.streams:
            return None
        queue = self.streams.pop(self.random.randrange(len(self.streams)))
        for block in self.blocks:
            if block.queue == queue:
                self.order(block)
        return self.inside(queue[0], self.cuda.cuStreamDestroy_v2, c_void_p(queue[1]))

    def ask_free_memory(self):
        return self.cuda.cuMemGetInfo_v2(byref(c_size_t()), byref(c_size_t()))

    # ---- Steps on memory

    def allocate(self):
        size = self.random.randint(1, self.random.choice([600, 4 * KiB, 64 * KiB, LARGEST]))
        address, queue, is_ordered = c_uint64(), self.any_queue(), self.random.random() < 0.4
        stream = c_void_p(queue[1])
        if is_ordered:
            result = self.cuda.cuMemAllocAsync(byref(address), c_size_t(size), stream)
        else:
            result = self.cuda.cuMemAlloc_v2(byref(address), c_size_t(size))
        if result != 0:
            return result
        owner = None if is_ordered else queue[0]
        self.blocks.append(Block(self.step, address.value, size, owner, queue))
        return size, self.cuda.cuMemsetD8Async(address, self.step % 256, c_size_t(size), stream)

    def free(self, block):
        self.unshare(block)
        queue = self.any_queue()
        if self.random.random() < 0.5 and block.owner in (None, queue[0]):
            self.order(block, queue)
            result = self.cuda.cuMemFreeAsync(c_uint64(block.address), c_void_p(queue[1]))
        else:
            self.order(block)
            result = self.cuda.cuMemFree_v2(c_uint64(block.address))
        if result == 0:
            self.blocks.remove(block)
        return result

    def read(self, block):
        self.order(block)
        offset, size = self.span(block)
        return digest(self.cuda, block.address + offset, size)

    def write(self, block):
        (offset, size), queue = self.span(block), self.any_queue()
        self.order(block, queue)
        target, stream = c_uint64(block.address + offset), c_void_p(queue[1])
        if self.random.random() < 0.5:
            return self.cuda.cuMemsetD8Async(target, self.step % 256, c_size_t(size), stream)
        source = self.host_bytes(size)
        result = self.cuda.cuMemcpyHtoDAsync_v2(target, source, c_size_t(size), stream)
        return result, self.cuda.cuStreamSynchronize(stream)

    def copy(self, block):
        source, queue = self.random.choice(self.blocks), self.any_queue()
        if source is block:
            return None
        self.order(block, queue)
        self.order(source, queue)
        (to, to_size), (start, size) = self.span(block), self.span(source)
        ends = c_uint64(block.address + to), c_uint64(source.address + start)
        size = c_size_t(min(size, to_size))
        return self.cuda.cuMemcpyDtoDAsync_v2(*ends, size, c_void_p(queue[1]))

    def rows(self, block):
        """An address, a pitch, a width and a number of rows, whose end may pass the block's."""
        offset, size = self.span(block)
        pitch = 512 * self.random.randint(1, 4)
        return block.address + offset, pitch, (size - 1) % pitch + 1, (size - 1) // pitch + 1

    def set_2d(self, block):
        (address, *shape), queue = self.rows(block), self.any_queue()
        pitch, width, height = map(c_size_t, shape)
        self.order(block, queue)
        return self.cuda.cuMemsetD2D8Async(
            c_uint64(address), pitch, self.step % 256, width, height, c_void_p(queue[1])
        )

    def copy_rows(self, block):
        """A 2D or 3D copy, from the host or to it."""
        self.order(block)
        address, pitch, width, height = self.rows(block)
        host = self.host_bytes(pitch * height)
        on_host, on_gpu = self.random.sample(["src", "dst"], 2)
        fields = {
            on_host + "MemoryType": HOST,
            on_host + "Host": ctypes.addressof(host),
            on_gpu + "MemoryType": DEVICE,
            on_gpu + "Device": address,
        } | {"srcPitch": pitch, "dstPitch": pitch, "Width": width}
        if self.random.random() < 0.5:
            result = self.cuda.cuMemcpy2DAsync_v2(byref(Copy2D(**fields, Height=height)), None)
        else:
            depth = self.random.choice([count for count in (1, 2, 3, 5) if height % count == 0])
            heights = dict.fromkeys(("Height", "srcHeight", "dstHeight"), height // depth)
            result = self.cuda.cuMemcpy3DAsync_v2(
                byref(Copy3D(**fields, **heights, Depth=depth)), None
            )
        return result, self.cuda.cuStreamSynchronize(None), zlib.crc32(host)

    def describe(self, block):
        inside = c_uint64(block.address + self.random.randrange(block.size))
        base, size, owner = c_uint64(block.address), c_size_t(), c_void_p()
        if self.current() not in self.open or block.owner is None:
            return None
        self.order(block)
        results = (
            self.cuda.cuMemGetAddressRange_v2(byref(base), byref(size), inside),
            self.cuda.cuPointerGetAttribute(byref(owner), OWNER, inside),
        )
        return results, base.value - block.address, size.value, self.name_of(owner.value)

    def share(self, block):
        self.order(block)
        if block.is_shared:
            verb = self.random.choice(["read", "write"])
            return self.ask_peer(verb, block.name, block.size + self.random.choice([0, 0, 0, 1]))
        if block.owner is not None and self.current() in set(self.open) - {block.owner}:
            return None  # Only its own context exports it.
        handle = IpcHandle()
        result = self.cuda.cuIpcGetMemHandle(byref(handle), c_uint64(block.address))
        block.is_shared = result == 0
        return result, result == 0 and self.ask_peer("open", block.name, bytes(handle).hex())

    # ---- The run

    def take_step(self):
        on_contexts = {
            self.retain: 2,
            self.release: 3,
            self.reset: 1,
            self.set_flags: 1,
            self.create: 1,
            self.destroy: 1,
            self.switch: 4 if self.current() in self.open else 60 * bool(self.open),
            self.make_stream: 3,
            self.end_stream: 2,
            self.ask_free_memory: 1,
            self.allocate: 20,
        }
        on_blocks = {
            self.free: 4 + len(self.blocks) // 2,
            self.read: 12,
            self.write: 8,
            self.copy: 6,
            self.set_2d: 3,
            self.copy_rows: 6,
            self.describe: 3,
            self.share: 8,
        }
        if not self.open:
            on_contexts |= {self.retain: 20, self.create: 20}
        weights = on_contexts | (on_blocks if self.blocks else {})
        (action,) = self.random.choices(list(weights), list(weights.values()))
        blocks = [self.random.choice(self.blocks)] if action in on_blocks else []
        result = action(*blocks)
        names = [(block.name, block.owner) for block in blocks]
        return f"{action.__name__} {names} -> {result}, in {self.current()}, {self.primary_state()}"

    def run(self):
        for self.step in range(STEPS):
            self.thread = self.random.choice(self.threads)
            print(self.step, self.thread.submit(self.take_step).result())
        self.retain()
        for block in self.blocks:
            self.order(block)
            print(block.name, self.inside(PRIMARY, digest, self.cuda, block.address, block.size))
        self.peer.communicate()


def program(seed):
    Program(int(seed)).run()


traces = {}


def scenario(machine):
    for seed in SEEDS:
        status, output, errors = machine.start(program, seed).wait()
        lines = output.splitlines()
        for alone, here in zip_longest(traces.setdefault(seed, lines), lines):
            expect(alone == here, f"seed {seed}: {here}; alone: {alone}\n{errors[-1000:]}")
        expect(status == 0, f"seed {seed} failed: {lines[-1:]}\n{errors[-1000:]}")
    return f"{sum(map(len, traces.values()))} results"


check(scenario)
