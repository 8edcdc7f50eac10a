"""A library's memory is registered with a network card, and freed with the registration kept.

Alone it stays in the library's cache, in the same pages. So does the free memory of a segment that
is registered whole. Right: the card's writes reach later blocks there, whatever the pool has done
meanwhile; and the memory goes once it is deregistered, or the library would have given it up.
"""

import contextlib

import moorage
from common import U64, C, Cuda, MiB, Pointer, case, command, expect, library, run
from moorage import _core

SIZE = 64 * MiB
# A second mapping holds the page that was there at that moment, as a device does.
VERBS = r"""
#include <sys/mman.h>
int refuses;
char* ibv_reg_mr(void* domain, char* at, size_t size) {
  return refuses ? NULL : mremap(at + size - 4096, 0, 4096, MREMAP_MAYMOVE);
}
int ibv_dereg_mr(char* region) { return refuses ? 16 : munmap(region, 4096); }
int gdr_pin_buffer(void* gdr, char* at, size_t size) { return 0; }
int cuFileBufRegister(char* at, size_t size) { return 0; }
int cuFileBufDeregister(char* at) { return 0; }
"""


class Job:
    def __init__(self):
        self.cuda, self.verbs = Cuda(), C.CDLL("libibverbs.so.1")
        self.verbs.ibv_reg_mr.restype = Pointer
        self.refuses = C.c_int.in_dll(self.verbs, "refuses")

    def allocate(self, size=SIZE, name="torch"):
        return _core.Buffer(size, name, 0, 0)

    def register(self, address, size=SIZE):
        return Pointer(self.verbs.ibv_reg_mr(None, U64(address), U64(size)))

    def register_and_free(self, size=SIZE, name="torch"):
        block = self.allocate(size, name)
        address, region = block.ptr, self.register(block.ptr, size)
        block.free()
        return address, region

    def expect_write(self, region, end, value):
        C.memset(region, value, 1)
        expect(self.cuda.read(U64(end - 4096)) == value, f"the card's write of {value} was lost")

    def expect_held(self, size, when):
        command("trim")
        held = moorage.stats()["held_bytes"]
        expect(held == size, f"the pool holds {held} bytes {when}")


def pages_stay():
    job = Job()

    def sleep():
        words = command("sleep")
        expect("registered memory stays" in words, words)
        command("wake")

    def grow():
        job.allocate(3 * SIZE, "cupy").free()
        _core.empty_cache("cupy", 0)

    # The second block ends within a page, which its registration splits.
    for name, size in (("torch", SIZE), ("rmm", SIZE + 2 * MiB)):
        address, region = job.register_and_free(size, name)
        for value, disturb in enumerate((lambda: command("trim"), moorage.trim, sleep, grow), 1):
            disturb()
            block = job.allocate(size, name)
            expect(block.ptr == address, "the registered pages did not serve a new block")
            job.expect_write(region, address + size, value)
            block.free()
        _core.empty_cache(name, 0)
        job.expect_held(0, "after the library has emptied its cache")


def segment_stays():
    job = Job()
    for is_wholly_free in (False, True):
        job.allocate().free()
        first = job.allocate(SIZE // 4)
        address = first.ptr
        if is_wholly_free:
            first.free()
        region = job.register(address)
        if not is_wholly_free:
            _core.empty_cache("torch", 0)  # A segment with a live block outlasts this.
            first.free()
        job.expect_held(SIZE, "of a registered segment")
        later = job.allocate()
        command("sleep")
        command("wake")
        job.expect_write(region, later.ptr + SIZE, 5)
        later.free()
        _core.empty_cache("torch", 0)
        job.expect_held(0, "after the library has emptied its cache")


def registrations_end():
    job = Job()
    address, first = job.register_and_free()
    second = job.register(address)
    job.verbs.ibv_dereg_mr(first)
    job.refuses.value = 1
    job.verbs.ibv_dereg_mr(second)
    job.expect_held(SIZE, "while one registration is left")
    job.register(address)  # It fails, and so keeps nothing.
    job.refuses.value = 0
    job.verbs.ibv_dereg_mr(second)
    expect("asleep" in command("sleep"), "deregistered memory kept the program awake")
    command("wake")

    block = job.allocate()
    address = U64(block.ptr)
    job.verbs.cuFileBufRegister(address, U64(SIZE))
    block.free()
    job.expect_held(SIZE, "for cuFile")
    job.verbs.cuFileBufDeregister(address)
    job.expect_held(0, "after cuFile's deregistration")

    native = job.cuda.allocate(SIZE)
    job.register(native.value)
    job.cuda.cuMemFree_v2(native)
    job.expect_held(0, "after cuMemFree")


def shortage_ends_them():
    job = Job()
    blocks = [job.allocate() for _ in range(4)]
    for block in blocks[::2]:
        job.verbs.gdr_pin_buffer(None, U64(block.ptr), U64(SIZE))
        block.free()
    job.expect_held(4 * SIZE, "for GDRCopy")
    job.allocate(2 * SIZE)


def others_leave_them():
    """Alone, a library that runs short or empties its cache cannot touch another's."""
    job = Job()
    blocks = [job.allocate() for _ in range(4)]
    regions = {block.ptr: job.register(block.ptr) for block in blocks[::2]}
    for block in blocks[::2]:
        block.free()
    with contextlib.suppress(MemoryError):
        job.allocate(2 * SIZE, "cupy")
        expect(False, "another library has taken the registered memory")
    expect(job.cuda.raw.cuMemAlloc_v2(C.byref(U64()), U64(2 * SIZE)), "so has native code")
    for value, block in enumerate([job.allocate(), job.allocate()], 1):
        job.expect_write(regions[block.ptr], block.ptr + SIZE, value)


def free_memory_waits_for_every_cache():
    job = Job()
    job.allocate(MiB, "cupy").free()
    _core.empty_cache("cupy", 0)
    block = job.allocate()
    address = block.ptr
    block.free()
    job.register(address)
    _core.empty_cache("cupy", 0)
    job.expect_held(SIZE, "after one of two libraries has emptied its cache")
    _core.empty_cache("torch", 0)
    job.expect_held(0, "after both have")


def main():
    library("libibverbs.so.1", VERBS)
    run(pages_stay, machine="azure-nd-h100-v5")
    run(segment_stays)
    run(registrations_end)
    run(shortage_ends_them, "--pool-limit", "256MiB")
    run(others_leave_them, "--pool-limit", "256MiB")
    run(free_memory_waits_for_every_cache)


case(main)
