"""Each way in which a library gives GPU memory to another device, however it finds the function.

Right: after a sleep and a wake the device's writes still arrive. Memory that the program has only
asked about leaves the GPU, and keeps its id.
"""

from common import (
    U64,
    C,
    Cuda,
    MiB,
    case,
    change_driver,
    command,
    expect,
    library,
    run,
    run_alone,
    write,
)

SIZE = 16 * MiB
# A second mapping holds the pages that were there at that moment, as a device does.
HOLD = r"""
#include <sys/mman.h>
static char* held[64];
static int count;
static uintptr_t hold(void* address, size_t size) {
  char* last = (char*)address + size - 4096;
  return (uintptr_t)(held[count++] = mremap(last, 0, 4096, MREMAP_MAYMOVE));
}
int device_writes(int value) {
  for (int at = 0; at < count; ++at) *held[at] = value;
  return count;
}
"""
VERBS = r"""
typedef struct { size_t size; int access; uint64_t mask, iova; void* address; } Attributes;
typedef struct { void* address; size_t size; } Range;
int old_calls;
uintptr_t old_reg_mr(void* pd, void* at, size_t size) { return ++old_calls, hold(at, size); }
uintptr_t new_reg_mr(void* pd, void* at, size_t size) { return hold(at, size); }
__asm__(".symver old_reg_mr, ibv_reg_mr@IBVERBS_1.0");
__asm__(".symver new_reg_mr, ibv_reg_mr@@IBVERBS_1.1");
uintptr_t ibv_reg_mr_iova(void* pd, void* at, size_t size) { return hold(at, size); }
uintptr_t ibv_reg_mr_iova2(void* pd, void* at, size_t size) { return hold(at, size); }
uintptr_t ibv_reg_mr_ex(void* pd, Attributes* it) { return hold(it->address, it->size); }
int ibv_rereg_mr(void* mr, int flags, void* pd, void* at, size_t size) { return !hold(at, size); }
uintptr_t mlx5dv_devx_umem_reg(void* card, void* at, size_t size) { return hold(at, size); }
uintptr_t mlx5dv_devx_umem_reg_ex(void* card, Range* it) { return hold(it->address, it->size); }
int gdr_pin_buffer(void* gdr, void* at, size_t size) { return !hold(at, size); }
int gdr_pin_buffer_v2(void* gdr, void* at, size_t size) { return !hold(at, size); }
int cuFileBufRegister(void* at, size_t size) { return !hold(at, size); }
"""
VERSIONS = "IBVERBS_1.0 { ibv_reg_mr; }; IBVERBS_1.1 { global: *; } IBVERBS_1.0;"
TRANSPORT = r"""
int ibv_reg_mr(), first_reg_mr(), cuFileBufRegister();
int gdr_pin_buffer_v2() __attribute__((weak));
__asm__(".symver first_reg_mr, ibv_reg_mr@IBVERBS_1.0");
void linked(void* at, size_t size) { ibv_reg_mr(NULL, at, size); }
void linked_long_ago(void* at, size_t size) { first_reg_mr(NULL, at, size); }
void linked_to_storage(void* at, size_t size) { cuFileBufRegister(at, size); }
void linked_weakly(void* at, size_t size) { gdr_pin_buffer_v2(NULL, at, size); }
static void call(int (*found)(), void* at, size_t size) { found(NULL, at, size); }
void by_default(void* at, size_t size) { call(dlsym(RTLD_DEFAULT, "ibv_reg_mr"), at, size); }
void by_version(void* at, size_t size) {
  call(dlvsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr", "IBVERBS_1.1"), at, size);
}
void by_default_version(void* at, size_t size) {
  call(dlvsym(RTLD_DEFAULT, "ibv_reg_mr", "IBVERBS_1.0"), at, size);
}
"""
PROBE = r"""
int ibv_reg_mr() __attribute__((weak));
int finds_verbs() { return ibv_reg_mr != NULL || dlsym(RTLD_DEFAULT, "ibv_reg_mr") != NULL; }
"""
BINDING = r"""
int cuMulticastBindAddr(uint64_t group, size_t offset, void* at, size_t size) {
  return !hold(at, size);
}
int cuMulticastBindAddr_v2(uint64_t group, int gpu, size_t offset, void* at, size_t size) {
  return !hold(at, size);
}
int cuLogicalEndpointBindAddr(unsigned id, int gpu, size_t offset, void* at, size_t size) {
  return !hold(at, size);
}
"""


def ways(cuda, verbs, transport):
    zero = U64(0)
    for name in ("ibv_reg_mr_iova", "ibv_reg_mr_iova2", "mlx5dv_devx_umem_reg", "gdr_pin_buffer"):
        yield name, lambda at, size, name=name: getattr(verbs, name)(None, at, size)
    yield "ex", lambda at, size: verbs.ibv_reg_mr_ex(None, (U64 * 5)(size, 7, 2, 0, at))
    yield "rereg", lambda at, size: verbs.ibv_rereg_mr(None, 1, None, at, size)
    yield "umem", lambda at, size: verbs.mlx5dv_devx_umem_reg_ex(None, (U64 * 2)(at, size))
    for name in ("linked", "linked_long_ago", "linked_to_storage", "linked_weakly"):
        yield name, getattr(transport, name)
    for name in ("by_default", "by_version", "by_default_version"):
        yield name, getattr(transport, name)
    yield "group", lambda at, size: cuda.cuMulticastBindAddr(zero, zero, at, size, zero)
    for name in ("cuMulticastBindAddr_v2", "cuLogicalEndpointBindAddr"):
        yield name, lambda at, size, name=name: getattr(cuda, name)(zero, 0, zero, at, size, zero)


def registers():
    cuda = Cuda()
    expect(not C.CDLL("libprobe.so").finds_verbs(), "the verbs seem to be there before they are")
    transport, verbs = C.CDLL("libtransport.so"), C.CDLL("libibverbs.so.1")
    last_pages = {}
    for name, way in ways(cuda, verbs, transport):
        address = cuda.allocate(SIZE)
        way(address, U64(SIZE))
        last_pages[name] = U64(address.value + SIZE - 4096)
    expect(C.c_int.in_dll(verbs, "old_calls").value == 2, "a call went to another version")
    command("sleep")
    command("wake")
    written = verbs.device_writes(42) + cuda.raw.device_writes(42)
    lost = [name for name, address in last_pages.items() if cuda.read(address) != 42]
    expect(written == len(last_pages) and not lost, f"the device's write was lost: {lost}")


def only_asks():
    """The calls with which cuFFT checks its operands."""
    cuda = Cuda()
    address = cuda.allocate(4 * SIZE, 7)

    def answers():
        size = U64()
        base = cuda.get("cuMemGetAddressRange_v2", C.byref(size), address)
        buffer_id, can_use_rdma = (cuda.get("cuPointerGetAttribute", at, address) for at in (7, 15))
        return base.value, size.value, buffer_id.value, can_use_rdma.value

    awake = answers()
    words = command("sleep")
    expect("asleep" in words and cuda.on_gpu() == 0, words)
    expect(answers() == awake, f"{answers()} asleep, and {awake} awake")
    expect(cuda.on_gpu() == 0, "a question woke the program")
    expect(cuda.read(address) == 7 and answers() == awake, "the block has changed")


def main():
    versions = write("versions", VERSIONS)
    verbs = library("libibverbs.so.1", HOLD + VERBS, f"-Wl,--version-script={versions}")
    library("libtransport.so", TRANSPORT, "-std=gnu17", verbs)
    library("libprobe.so", PROBE, "-std=gnu17")
    run(only_asks)
    change_driver(HOLD + BINDING)
    run_alone(registers)
    run(registers)


case(main)
