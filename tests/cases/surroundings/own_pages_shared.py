"""A program maps memory itself, sleeps, and then gives it to a network card, a multicast group, a
sparse array or a logical endpoint. NCCL has some of its own.

Right: the other side gets the program's memory, on the GPU. From then on that stays where it is,
and a sleep moves the rest and says what is left and why.
"""

from common import U64, C, Cuda, GiB, MiB, case, change_driver, command, expect, library, run

#: Each function notes the first byte of what it is given, if that is one piece on the GPU.
DRIVER = """
int cuMemGetAllocationPropertiesFromHandle(Pages*, uint64_t), cuMemUnmap(uint64_t, size_t);
int cuMemAddressReserve(uint64_t*, size_t, size_t, uint64_t, uint64_t);
int cuMemMap(uint64_t, size_t, size_t, uint64_t, uint64_t);
int cuMemSetAccess(uint64_t, size_t, int*, size_t);
int cuPointerGetAttribute(void*, int, uint64_t);
int first_byte;
static int take_address(uint64_t address) {
  int type = 0;
  if (NEXT(cuPointerGetAttribute)(&type, 2, address) || type != 2) return INVALID_VALUE;
  first_byte = *(char*)address;
  return 0;
}
static int take(uint64_t handle, size_t size) {
  uint64_t at;
  int access[] = {DEVICE, 0, 3};
  return NEXT(cuMemAddressReserve)(&at, size, 0, 0, 0) ?: NEXT(cuMemMap)(at, size, 0, handle, 0) ?:
         NEXT(cuMemSetAccess)(at, size, access, 1) ?: take_address(at) ?:
         NEXT(cuMemUnmap)(at, size);
}
/* A group's handle is that of a host page, so the driver may once have used it for the GPU's. */
static int check_group(uint64_t group) {
  Pages pages;
  return NEXT(cuMemGetAllocationPropertiesFromHandle)(&pages, group) ?: pages.place != HOST_NUMA;
}
static uint64_t first_of_group(void) {
  int (*create)(uint64_t*, size_t, Pages*, uint64_t) = dlsym(RTLD_NEXT, "cuMemCreate");
  uint64_t group = 0;
  create(&group, 2 << 20, &(Pages){1, 0, HOST_NUMA}, 0);
  return group;
}
int cuMulticastCreate(uint64_t* group, void* properties) { return !(*group = first_of_group()); }
int cuMulticastAddDevice(uint64_t group, int device) { return check_group(group); }
int cuMulticastBindMem(uint64_t group, size_t at, uint64_t pages, size_t from, size_t size) {
  return check_group(group) ?: take(pages, size);
}
int cuMulticastBindAddr(uint64_t group, size_t at, uint64_t address, size_t size, long flags) {
  return check_group(group) ?: take_address(address);
}
int cuLogicalEndpointBindMem(int id, int gpu, size_t at, uint64_t pages, size_t from, size_t size) {
  return take(pages, size);
}
int cuMemMapArrayAsync(uint64_t* change, unsigned count, void* stream) {
  return take(change[8], change[9]);  /* Its handle, and the size in place of an offset. */
}
int cuMemGetHandleForAddressRange(int* fd, uint64_t address, size_t size, int type, long flags) {
  return take_address(address);
}
"""
VERBS = """
void* ibv_reg_mr(void* domain, void* address, size_t size, int access) { return malloc(1); }
int ibv_dereg_mr(void* region) { return 0; }
"""
NCCL = """
int cuMemCreate(uint64_t*, size_t, Pages*, uint64_t);
int ncclMemAlloc(size_t size) {
  uint64_t pages;
  return cuMemCreate(&pages, size, &(Pages){1, 0, DEVICE}, 0);
}
"""
SIZE = 100 * MiB
ZERO = U64(0)


def make(cuda, value):
    properties = (C.c_int * 8)(1, 0, 1, 0)
    pages, address = cuda.get("cuMemCreate", U64(SIZE), properties, ZERO), cuda.reserve(SIZE)
    cuda.cuMemMap(address, U64(SIZE), ZERO, pages, ZERO)
    cuda.cuMemSetAccess(address, U64(SIZE), (C.c_int * 3)(1, 0, 3), U64(1))
    cuda.fill(address, value)
    return pages, address


def sleep_and_expect(cuda, left, *words):
    said = command("sleep")
    expect("asleep" in said and all(word in said for word in words), said)
    expect(cuda.on_gpu() == left, f"sleep left {cuda.on_gpu() // MiB} MiB: {said}")


def shares():
    cuda, size = Cuda(), U64(SIZE)
    first_byte = C.c_int.in_dll(cuda.raw, "first_byte")
    ways = [
        lambda pages, _: cuda.cuMulticastBindMem(group, ZERO, pages, ZERO, size, ZERO),
        lambda _, address: cuda.cuMulticastBindAddr(group, ZERO, address, size, ZERO),
        lambda pages, _: cuda.cuLogicalEndpointBindMem(1, 0, ZERO, pages, ZERO, size, ZERO),
        lambda pages, _: cuda.cuMemMapArrayAsync((U64 * 12)(*[0] * 8, pages, size), 1, None),
        lambda _, address: cuda.get("cuMemGetHandleForAddressRange", address, size, 1, ZERO),
    ]
    buffers = [make(cuda, 1 + number) for number in range(len(ways) + 1)]
    sleep_and_expect(cuda, 0)
    group = cuda.get("cuMulticastCreate", None)
    expect(group.value not in [pages.value for pages, _ in buffers], "two have one handle")
    cuda.cuMulticastAddDevice(group, 0)
    for count, (way, buffer) in enumerate(zip(ways, buffers, strict=False), 1):
        way(*buffer)
        expect(first_byte.value == count, f"way {count} was given a byte of {first_byte.value}")
        sleep_and_expect(cuda, count * SIZE, f"{count}00.00 MiB", "another process or device")
    cuda.cuMemRelease(group)
    seen = [cuda.read(address) for _, address in buffers]
    expect(seen == [1, 2, 3, 4, 5, 6], f"the program reads {seen}")


def registers():
    cuda, verbs = Cuda(), C.CDLL("libibverbs.so.1")
    _, address = make(cuda, 1)
    sleep_and_expect(cuda, 0)
    verbs.ibv_reg_mr.restype = U64
    for region in [verbs.ibv_reg_mr(None, address, U64(4096), 7) for _ in range(2)]:
        sleep_and_expect(cuda, SIZE)
        verbs.ibv_dereg_mr(U64(region))
    sleep_and_expect(cuda, 0)
    expect(cuda.read(address) == 1, "the data changed")


def communicates():
    """The limit is 256 MiB."""
    cuda, nccl = Cuda(), C.CDLL("libnccl.so.2")
    _, address = make(cuda, 1)
    expect(nccl.ncclMemAlloc(U64(SIZE)) == 0, "NCCL was refused")
    expect(not cuda.map_own_pages(cuda.reserve(SIZE), SIZE), "NCCL's memory is not counted")
    expect(nccl.ncclMemAlloc(U64(GiB)) == 0, "NCCL was refused past the limit")
    sleep_and_expect(cuda, SIZE + GiB, "1.10 GiB", "libnccl.so.2", "context")
    expect(cuda.read(address) == 1, "the data changed")


def main():
    change_driver(DRIVER)
    library("libibverbs.so.1", VERBS)
    library("libnccl.so.2", NCCL, "-O0")
    run(shares)
    run(registers)
    run(communicates, "--pool-limit", "256MiB")


case(main)
