"""A program built by nvcc, alone and under `moorage wrap`: its allocations and its launches.

Runs with and without moorage take turns, so that drift in the machine's speed falls on both.
Launches are compared within each run. Alone, that compares the driver with itself, and so shows the
method's own error. The target for a launch is at most 1.01.
"""

import argparse
import shutil
import subprocess
import tempfile
from statistics import median

from harness import BENCH, print_table, result_of

CALLS = {
    "plain_small": "`cudaMalloc` and `cudaFree`, 4 KiB",
    "plain_large": "The same, 64 MiB",
    "ordered_small": "`cudaMallocAsync` and `cudaFreeAsync`, 4 KiB",
    "ordered_large": "The same, 64 MiB",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    prefixes = {"alone": [], "moorage": ["moorage", "wrap", "--"]}
    results: dict[str, list[dict[str, float]]] = {name: [] for name in prefixes}
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/native_calls"
        nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        source = BENCH / "workloads/native_calls.cu"
        subprocess.run([nvcc, "-O2", "-arch=native", source, "-ldl", "-o", program], check=True)
        for turn in range(runs):
            for name in sorted(prefixes, reverse=turn % 2 == 1):
                results[name].append(result_of([*prefixes[name], program]))

    if not all(run["is_guarded"] for run in results["moorage"]):
        raise SystemExit("The launches did not pass through the guard.")

    def cells(figure: str, form: str) -> list[str]:
        sides = ([run[figure] for run in results[name]] for name in prefixes)
        return [f"{median(v):{form}} ({min(v):{form}} to {max(v):{form}})" for v in sides]

    def row(call: str) -> list[str]:
        alone, ours = (median(run[call] for run in results[name]) for name in prefixes)
        return [CALLS[call], *cells(call, ",.0f"), f"{alone / ours:.1f} times faster"]

    print_table("Nanoseconds: median (range)", ["", *prefixes, ""], map(row, CALLS))
    launches = [
        ["Nanoseconds", *cells("launch", ",.0f")],
        ["Over the driver's own, in the same process", *cells("launch_ratio", ".4f")],
    ]
    print_table("A kernel launch: median (range)", ["", *prefixes], launches)


if __name__ == "__main__":
    main()
