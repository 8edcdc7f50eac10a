"""Time a Dask cluster's start, and a job that spills, under moorage and under dask-cuda.

Start-up runs from the first import to the first finished task, with the worker's context open. The
job makes 3 GiB of results, half with CuPy and half with PyTorch, under a `device_memory_limit` of
1 GiB, then reads them all back and checks the answer.
"""

import importlib.util
import statistics
import subprocess
import sys

from harness import print_table, result_of, workload

STARTS, ROUNDS = 3, 3


def main() -> None:
    if importlib.util.find_spec("distributed") is None:
        print("Dask is not installed, so it was not timed")
        return
    packages = {"moorage": "moorage.dask"}
    if importlib.util.find_spec("dask_cuda"):
        packages["dask-cuda"] = "dask_cuda"
    else:
        print("dask-cuda is not installed, so it was not timed")

    # The bridges are compiled once per installation, and the file cache is warmed for both.
    warm_up = [sys.executable, "-c", "import distributed, torch"]
    subprocess.run(["moorage", "run", "--workers", "1", "--", *warm_up], check=True)
    runs: dict[str, list[dict]] = {name: [] for name in packages}
    for rounds in [0] * (STARTS - 1) + [ROUNDS]:
        for name, package in packages.items():
            runs[name].append(result_of(workload("dask_job", package, str(rounds))))

    def summary(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"

    print_table(
        "Dask on one GPU, in seconds: median (range). Target: moorage is not slower in either",
        ["", "Start-up", "Job", "Serializers added for the job"],
        (
            [
                name,
                summary([run["start_s"] for run in own]),
                summary(own[-1]["job_s"]),
                ", ".join(own[-1]["added"]) or "none",
            ]
            for name, own in runs.items()
        ),
    )


if __name__ == "__main__":
    main()
