"""For bench/sharing.py: on each request, fill so many bytes in CuPy or JAX, and free them again."""

import importlib
import json
import sys
import time

GiB = 1 << 30
arrays = importlib.import_module({"cupy": "cupy", "jax": "jax.numpy"}[sys.argv[1]])


def take(size: int) -> float:
    began = time.perf_counter()
    pieces = [arrays.full(GiB // 4, 7, dtype="int32") for _ in range(size // GiB)]
    assert all(int(piece[-1]) == 7 for piece in pieces)
    return time.perf_counter() - began


if __name__ == "__main__":
    take(GiB)
    print("null", flush=True)
    for line in sys.stdin:
        print(take(json.loads(line)[1]), flush=True)
