"""GPT-2 training steps, then single allocations, for each line on standard input.

One process can be faster than the next all its life. So an allocation's time is given beyond that
of an empty tensor, which runs the same code but never reaches the allocator.
"""

import json
import sys
import time
import timeit
from statistics import median

import torch
from models import gpt2, gpt2_training

DEEP = 40  # Frames, about as many as under a transformer's attention layer.


def allocation_ns(frames: int) -> float:
    if frames > 0:
        return allocation_ns(frames - 1)
    names = {"empty": torch.empty, "device": torch.device("cuda:0")}
    real, none = (timeit.Timer(f"empty({n}, device=device)", globals=names) for n in (1000, 0))
    return median(real.timeit(100) - none.timeit(100) for _ in range(15)) / 100 * 1e9


def main() -> None:
    if sys.argv[1:] == ["history"]:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    run_round = gpt2_training(gpt2(), [512, 640])
    for _ in sys.stdin:
        start = time.perf_counter()
        steps = len(run_round())
        torch.cuda.synchronize()
        step_s = (time.perf_counter() - start) / steps
        report = {"step_s": step_s, "shallow": allocation_ns(0), "deep": allocation_ns(DEEP)}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
