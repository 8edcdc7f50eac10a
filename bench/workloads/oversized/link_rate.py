"""The rate of copies between the GPU and pinned host memory: out, in, and both at once.

It measures them again for each line of its input, since other machines' work can change them.
"""

import json
import statistics
import sys
import time

import cupy
from cupy.cuda import runtime

BYTES = 1 << 29
device = [cupy.cuda.alloc(BYTES) for _ in range(2)]
host = [cupy.cuda.alloc_pinned_memory(BYTES) for _ in range(2)]
streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
outward = (host[0].ptr, device[0].ptr, BYTES, runtime.memcpyDeviceToHost, streams[0].ptr)
inward = (device[1].ptr, host[1].ptr, BYTES, runtime.memcpyHostToDevice, streams[1].ptr)


def rate(*copies: tuple[int, ...]) -> float:
    """Bytes a second, for each of the copies."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        for copy in copies:
            runtime.memcpyAsync(*copy)
        runtime.deviceSynchronize()
        seconds.append(time.perf_counter() - start)
    return BYTES / statistics.median(seconds)


name = runtime.getDeviceProperties(0)["name"].decode()
for _ in sys.stdin:
    rates = {"out": rate(outward), "in": rate(inward), "both": rate(outward, inward)}
    print(json.dumps({"gpu": name, "rates": rates}), flush=True)
