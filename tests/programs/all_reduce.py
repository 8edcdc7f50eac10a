"""An ordinary script for torchrun, which knows nothing of moorage: all_reduce.py BACKEND."""

import os
import sys

import torch
import torch.distributed as dist

backend = sys.argv[1]
device = torch.device("cpu")
if backend == "nccl":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group(backend, init_method="env://")
total = torch.tensor([dist.get_rank() + 1], device=device)
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: sum {total.item()}")
dist.destroy_process_group()
