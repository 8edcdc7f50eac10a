"""Time empty workers from start to end under moorage, on a simulated DGX-1, and under torchrun.

python bench/startup.py [--moorage PATH] [--torchrun PATH] [--runs N]
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time


def median_ms(command: list[str], runs: int) -> float:
    times = []
    for _ in range(runs + 1):
        began = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        times.append((time.perf_counter() - began) * 1000)
        if done.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return statistics.median(times[1:])  # The first run only warms the file cache.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moorage", default=shutil.which("moorage"), help="a release build")
    parser.add_argument("--torchrun", default=shutil.which("torchrun"))
    parser.add_argument("--runs", type=int, default=21)
    options = parser.parse_args()
    if not options.moorage:
        parser.error("moorage is not on PATH; give --moorage")

    simulated = [options.moorage, "simulate", "dgx-1", "--", options.moorage, "run"]
    eight = median_ms([*simulated, "--", "true"], options.runs)
    eighty = median_ms([*simulated, "--workers-per-gpu", "10", "--", "true"], options.runs)
    print(f"moorage,   8 workers: {eight:7.1f} ms  (target: at most 100; simulated DGX-1)")
    print(
        f"moorage,  80 workers: {eighty:7.1f} ms  {eighty / eight:.1f} times 8 (target: at most 12)"
    )
    if not options.torchrun:
        print("torchrun was not found, so it was not timed; give --torchrun")
        return
    command = [
        options.torchrun,
        "--nproc-per-node",
        "8",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        "29517",
        "--no-python",
        "true",
    ]
    peer = median_ms(command, min(options.runs, 3))
    ratio = peer / eight
    print(f"torchrun,  8 workers: {peer:7.1f} ms  {ratio:.0f} times as long (target: at least 20)")


if __name__ == "__main__":
    main()
