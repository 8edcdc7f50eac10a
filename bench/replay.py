"""`moorage replay` on long logs: time must follow the rows, and memory the live blocks.

It needs no GPU. Logs go through a pipe to a simulated one, so nothing large is written to disk.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from harness import print_table

LAP = 100_000

# The high-water mark of memory survives exec, so a small parent measures it and not this one.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(status != 0)
"""


def log(rows: int, live: int) -> Iterator[str]:
    """`live` blocks are allocated, and then laps of frees and allocations among them follow."""
    sizes = random.Random(0)

    def row(action: str, block: int) -> str:
        return f"1,00:00:00.000000,{action},{(block + 1) << 20:#x},{sizes.randrange(1, 16384)},0\n"

    yield "Thread,Time,Action,Pointer,Size,Stream\n"
    yield from (row("allocate", block) for block in range(live))
    blocks = sizes.choices(range(live), k=LAP // 2)
    lap = [row(action, block) for block in blocks for action in ("free", "allocate")]
    laps, rest = divmod(rows - live, LAP)
    yield from ["".join(lap)] * laps
    yield from lap[:rest]


def measure(rows: int, live: int) -> list[object]:
    replay = ["moorage", "simulate", "dgx-a100", "--", "moorage", "replay", "/dev/stdin", "--json"]
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-S", "-c", MEASURE, *replay]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, text=True) as process:
            assert process.stdin is not None
            process.stdin.writelines(log(rows, live))
        output.seek(0)
        result, usage = output.read().splitlines()
    if process.returncode != 0 or json.loads(result)["operations"] != rows:
        raise SystemExit(f"not all of {rows} rows were replayed: {result}")
    seconds, kibibytes = map(float, usage.split())
    cost = [f"{seconds:.2f}", f"{seconds / rows * 1e9:.0f}", f"{kibibytes / 1024:.0f}"]
    return [f"{rows:,}", f"{live:,}", *cost]


def main() -> None:
    cases = [(rows, 1000) for rows in (1_000_000, 3_000_000, 10_000_000)]
    cases += [(10_000_000, live) for live in (100_000, 1_000_000)]
    heading = ["Rows", "Live blocks", "CPU seconds", "ns a row", "Peak memory, MiB"]
    print_table("moorage replay, on a simulated GPU", heading, (measure(*case) for case in cases))


if __name__ == "__main__":
    main()
