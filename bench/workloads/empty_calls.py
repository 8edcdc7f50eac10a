"""The time of `torch.empty` and `cupy.empty`, each with its free. `rmm` uses RMM's hooks."""

import json
import sys
import timeit

import cupy
import torch

if sys.argv[1:] == ["rmm"]:
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator
    from rmm.allocators.torch import rmm_torch_allocator

    rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 30)
    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    cupy.cuda.set_allocator(rmm_cupy_allocator)

device = torch.device("cuda:0")
calls = {"torch": "torch.empty(1000, device=device)", "cupy": "cupy.empty(1000)"}
for _ in sys.stdin:
    times = {
        name: timeit.timeit(call, number=20_000, globals=globals()) for name, call in calls.items()
    }
    print(json.dumps({name: seconds / 20_000 * 1e9 for name, seconds in times.items()}), flush=True)
