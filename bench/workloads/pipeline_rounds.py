"""One round of mixed_pipeline.py for each line of input, on a tenth of the GPU."""

import json
import os
import sys
import time
from pathlib import Path

if "--no-timeline" in sys.argv:
    del os.environ["MOORAGE_RUN_DIR"]

import torch
from mixed_pipeline import WIDTH, deduplicate, train


def sampler_seconds() -> float:
    """The CPU time of moorage's own thread; zero where the kernel does not count it."""
    for task in Path("/proc/self/task").iterdir():
        try:
            if (task / "comm").read_text().strip() == "moorage-status":
                return int((task / "schedstat").read_text().split()[0]) / 1e9
        except OSError:
            continue
    return 0.0


def main() -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    budget = torch.cuda.get_device_properties(0).total_memory // 10
    layers = [m for _ in range(12) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers).cuda()
    for _ in sys.stdin:
        sampled, start = sampler_seconds(), time.perf_counter()
        train(model, deduplicate(budget, 0)[1], budget)
        round_s = time.perf_counter() - start
        result = {"pid": os.getpid(), "round_s": round_s, "sampler_s": sampler_seconds() - sampled}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
