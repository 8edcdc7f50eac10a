"""Share work among the GPUs from Python, and collect the results.

    python examples/shards.py

Without a GPU, put `moorage simulate dgx-1 --` in front.
"""

import os

import moorage


def load(shards: list[int]) -> tuple[int, int]:
    mine = shards[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]
    buffers = [moorage.Buffer(size, library="shards") for size in mine]
    return len(buffers), moorage.stats()["live_bytes"]


if __name__ == "__main__":
    for rank, (count, size) in enumerate(moorage.spawn(load, args=[[8 << 20] * 24])):
        print(f"rank {rank} holds {count} shards in {size >> 20} MiB")
