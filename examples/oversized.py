"""A CUDA program that knows nothing of moorage, and works on 1.5 GiB in twelve blocks.

    moorage wrap --pool-limit 1GiB --memory paged -- python oversized.py

It needs only the driver, real or simulated.
"""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

MiB = 1 << 20
BLOCKS, ROUNDS, PASSES = 12, 6, 4

# Each thread turns one 32-bit number x into x * factor + amount.
PTX = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry step(.param .u64 block, .param .u32 factor, .param .u32 amount) {
  .reg .u32 %r<6>;
  .reg .u64 %address;
  ld.param.u64 %address, [block];
  ld.param.u32 %r0, [factor];
  ld.param.u32 %r1, [amount];
  mov.u32 %r2, %ctaid.x;
  mov.u32 %r3, %tid.x;
  mad.lo.u32 %r4, %r2, 256, %r3;
  mad.wide.u32 %address, %r4, 4, %address;
  ld.u32 %r5, [%address];
  mad.lo.u32 %r5, %r5, %r0, %r1;
  st.u32 [%address], %r5;
  ret;
}
"""
bodies: list[Any] = []  # The simulator keeps only their addresses.


def load_kernel(cuda: ctypes.CDLL, call: Callable[..., None], size: int) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    if not hasattr(cuda, "moorage_sim_function"):
        call("cuModuleLoadData", byref(module), PTX)
        call("cuModuleGetFunction", byref(function), module, b"step")
        return function

    def step(arguments: int) -> None:
        """On the simulator, it reaches the whole block but computes one number in each MiB."""
        block = c_uint64.from_address(arguments)
        factor, amount = (c_uint32 * 2).from_address(arguments + 8)
        if cuda.moorage_sim_write(block, c_uint64(size)):
            for address in range(block.value, block.value + size, MiB):
                number = c_uint32.from_address(address)
                number.value = number.value * factor + amount

    cuda.moorage_sim_write.restype = c_void_p
    bodies.append(ctypes.CFUNCTYPE(None, c_void_p)(step))
    call("moorage_sim_function", bodies[-1], (c_size_t * 3)(8, 4, 4), c_size_t(3), byref(function))
    return function


def work(size: int = 128 * MiB) -> str:
    """Compute on blocks of `size` bytes, and check a number in each MiB of them."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if result := getattr(cuda, name)(*arguments):
            text = ctypes.c_char_p()
            cuda.cuGetErrorName(result, byref(text))
            raise RuntimeError(f"{name}: {(text.value or b'?').decode()}")

    def launch(block: c_uint64, factor: int, amount: int) -> None:
        values = (block, c_uint32(factor), c_uint32(amount))
        parameters = (c_void_p * 3)(*map(ctypes.addressof, values))
        call("cuLaunchKernel", kernel, size // 1024, 1, 1, 256, 1, 1, 0, None, parameters, None)

    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    kernel = load_kernel(cuda, call, size)
    blocks = [c_uint64() for _ in range(BLOCKS)]
    for index, block in enumerate(blocks, 1):
        call("cuMemAlloc_v2", byref(block), c_size_t(size))
        launch(block, 0, index)
    for block in blocks * ROUNDS:
        for _ in range(PASSES):
            launch(block, 3, 0)
    number = c_uint32()
    for index, block in enumerate(blocks, 1):
        for address in range(block.value, block.value + size, MiB):
            call("cuMemcpyDtoH_v2", byref(number), c_uint64(address), c_size_t(4))
            if number.value != index * 3 ** (ROUNDS * PASSES) % 2**32:
                raise RuntimeError(f"block {index} holds a wrong number")
    for block in blocks:
        call("cuMemFree_v2", block)
    return f"right results in {BLOCKS * size // MiB} MiB"


if __name__ == "__main__":
    print(work())
