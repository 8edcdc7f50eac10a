"""Assign 12 GiB of rows to their nearest centres with CuPy, again and again, as k-means does.

A step is one pass over the rows. `--by-hand` keeps them in pinned host memory and copies each
chunk in for its turn, as a user does when they do not fit. With `--one-array` the chunks are
slices of a single array, which is itself larger than the limit.
"""

import argparse

import cupy
import cupyx
import steps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--by-hand", action="store_true")
parser.add_argument("--one-array", action="store_true")
args = steps.begin(parser, 8)

ROWS, WIDTH, CENTRES, CHUNKS = 1 << 16, 1024, 1024, 48
random = cupy.random.default_rng(0)
if args.one_array:
    chunks = list(cupy.empty((CHUNKS, ROWS, WIDTH), "f4"))
elif args.by_hand:
    chunks = [cupyx.empty_pinned((ROWS, WIDTH), "f4") for _ in range(CHUNKS)]
else:
    chunks = [cupy.empty((ROWS, WIDTH), "f4") for _ in range(CHUNKS)]
for chunk in chunks:
    rows = random.standard_normal((ROWS, WIDTH), dtype="f4")
    if args.by_hand:
        rows.get(out=chunk)
    else:
        chunk[...] = rows
del rows
centres = random.standard_normal((CENTRES, WIDTH), dtype="f4")


def step() -> int:
    global centres
    sums, total = cupy.zeros_like(centres), cupy.zeros((), "i8")
    for chunk in chunks:
        rows = cupy.asarray(chunk)
        nearest = (rows @ centres.T).argmax(axis=1)
        sums += (nearest == cupy.arange(CENTRES)[:, None]).astype("f4") @ rows
        total += nearest.sum()
    centres = sums / cupy.linalg.norm(sums, axis=1, keepdims=True)
    return int(total)


# CuPy keeps no peak: the rows, and three temporaries of a chunk's size.
steps.run(step, args.steps, lambda: (CHUNKS + 3) * ROWS * WIDTH * 4)
