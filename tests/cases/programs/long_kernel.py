"""A program frees memory, starts a kernel of several seconds, and wants the memory while that runs.

Right: it gets it, at once or after the kernel.
"""

from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from common import ON_GPU, GiB, Gpu, MiB, check


def make_holes(gpu):
    """Leaves 1 GiB free in holes of 8 MiB, and little else."""
    gpu.allocate(gpu.free_bytes() - 2 * GiB - 256 * MiB)
    for block in [gpu.allocate(8 * MiB) for _ in range(256)][::2]:
        gpu.free(block)


def holes(kernels):
    gpu = Gpu()
    make_holes(gpu)
    gpu.launch(kernels, "run_for", gpu.stream(), 5000, 0)
    gpu.allocate(GiB)


def holes_for_pages_of_its_own(kernels):
    gpu, pages = Gpu(), c_uint64()
    make_holes(gpu)
    gpu.launch(kernels, "run_for", gpu.stream(), 2500, 0)
    gpu.call("cuMemCreate", byref(pages), c_size_t(GiB), (c_int * 8)(1, 0, 1, 0), c_uint64(0))


def small_frees_before_the_kernel(kernels):
    gpu, mempool, everything = Gpu(), c_void_p(), c_uint64(2**64 - 1)
    stream = gpu.stream()
    gpu.call("cuDeviceGetDefaultMemPool", byref(mempool), 0)
    gpu.call("cuMemPoolSetAttribute", mempool, 4, byref(everything))  # The release threshold.
    gpu.allocate(gpu.free_bytes() - 3 * GiB)
    for block in [gpu.allocate(64 * MiB, stream) for _ in range(32)]:
        gpu.free(block, stream)
    gpu.call("cuStreamSynchronize", stream)
    gpu.launch(kernels, "run_for", stream, 6000, 0)
    gpu.allocate(2 * GiB)


def on_a_peer(kernels):
    gpu, peer = Gpu(), c_void_p()
    block = gpu.allocate(50 * GiB)
    gpu.call("cuDevicePrimaryCtxRetain", byref(peer), 1)
    gpu.call("cuCtxSetCurrent", peer)
    gpu.call("cuCtxEnablePeerAccess", gpu.context, 0)
    gpu.launch(kernels, "run_for", gpu.stream(), 5500, 0)
    gpu.call("cuCtxSetCurrent", gpu.context)
    gpu.free(block)
    gpu.allocate(50 * GiB)


def scenario(machine):
    kernels = machine.kernels()
    for program in (holes, holes_for_pages_of_its_own, small_frees_before_the_kernel):
        machine.start(program, kernels).finish()
    if not ON_GPU:
        machine.environment["CUDA_VISIBLE_DEVICES"] = "0,1"
        machine.start(on_a_peer, kernels).finish()
    return "each request was served"


check(scenario)
