"""Start a worker on each GPU, in which two libraries take turns with more than half of its pool.

With a pool each, the second would run out of memory. Without a GPU, a DGX-1 is simulated.
"""

import ctypes
import os
import subprocess
import sys
import sysconfig

import moorage

MiB = 1 << 20


def use(library: str, size: int, value: int) -> int:
    """Take memory under a library's name, write to it with CUDA, and read it back."""
    buffer = moorage.Buffer(size, library=library)
    cuda, context, byte = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_ubyte()
    last, one = ctypes.c_uint64(buffer.ptr + size - 1), ctypes.c_size_t(1)
    results = [
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
        cuda.cuCtxSetCurrent(context),
        cuda.cuMemsetD8Async(last, value, one, None),
        cuda.cuMemcpyDtoH_v2(ctypes.byref(byte), last, one),
    ]
    if any(results) or byte.value != value:
        raise SystemExit(f"{library} wrote {value} and read {byte.value}; CUDA said {results}")
    return buffer.ptr


def worker() -> None:
    same = use("loader", 600 * MiB, 1) == use("trainer", 600 * MiB, 2)
    stats = moorage.stats()
    peaks = [f"{name} {one['peak_bytes'] // MiB} MiB" for name, one in stats["libraries"].items()]
    print(
        f"{os.environ['MOORAGE_DEVICE_UUID'][:12]}: {', then '.join(peaks)}"
        f" at {'the same address' if same else 'different addresses'};"
        f" the pool holds {stats['held_bytes'] // MiB} MiB"
    )


def main() -> int:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = ["moorage", "run", "--pool-limit", "1GiB", "--", sys.executable, __file__]
    try:
        has_gpu = any(device["vendor"] == "nvidia" for device in moorage.devices())
    except moorage.Error:
        has_gpu = False
    if has_gpu:
        kind = "simulated " if "MOORAGE_SIMULATE" in os.environ else ""
        print(f"Running on this machine's {kind}GPUs:", flush=True)
    else:
        print("No NVIDIA GPU here, so running on a simulated DGX-1:", flush=True)
        command = ["moorage", "simulate", "dgx-1", "--", *command]
    return subprocess.run(command, env=os.environ | {"PATH": search}).returncode


if __name__ == "__main__":
    sys.exit(worker() if "MOORAGE_DEVICE_UUID" in os.environ else main())
