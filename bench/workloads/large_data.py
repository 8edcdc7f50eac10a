"""PyTorch and CuPy each keep 3 GiB alive and compute on all of it."""

import json
import time

import cupy
import torch

SHARDS, LENGTH = 12, 32 << 20
tensors = [torch.arange(LENGTH, device="cuda") + shard for shard in range(SHARDS)]
arrays = [cupy.arange(LENGTH, dtype=cupy.int64) * shard for shard in range(SHARDS)]

seconds = []
for _ in range(5):
    start = time.perf_counter()
    total = 0
    for tensor, array in zip(tensors, arrays, strict=True):
        array += cupy.from_dlpack(tensor)
        array &= 0xFFFFF
        tensor += 1
        total += int(torch.from_dlpack(array).sum())
    seconds.append(time.perf_counter() - start)
print(json.dumps({"total": total, "round_s": sorted(seconds)[2]}))
