"""The pool beside RMM, PyTorch's allocator and cudaMallocAsync, all driven from C++."""

import argparse
import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import BENCH, print_table

#: The program, its variant, and PyTorch's setting.
CONTENDERS = {
    "moorage": ("bench_moorage", "held", ""),
    "RMM pool": ("bench_rmm", "pool", ""),
    "RMM arena": ("bench_rmm", "arena", ""),
    "PyTorch": ("bench_torch", "", "expandable_segments:False"),
    "PyTorch expandable": ("bench_torch", "", "expandable_segments:True"),
    "cudaMallocAsync": ("bench_async", "", ""),
    "moorage, streams not held": ("bench_moorage", "", ""),
}
THREADS = {
    "1 thread": "threads:1",
    "8 threads": "threads:8",
    "16 threads": "threads:16",
    "32 threads": "threads:32",
    "16, freed by another": "handoff:16",
}
BLOCKS = [10_000, 100_000, 1_000_000]

Results = dict[str, dict[str, Any]]


def measure(contender: str, requests: dict[str, str]) -> dict[str, Any]:
    program, variant, setting = CONTENDERS[contender]
    done = subprocess.run(
        [program, variant, *requests.values()],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting},
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        print(f"{contender} stopped early: {done.stderr[:500]}", file=sys.stderr)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    return dict(zip(requests, map(json.loads, lines), strict=False))


def unpacked(folder: Path, scratch: Path) -> dict[str, Path]:
    """By name. This way each log is unpacked only once."""
    traces = {}
    for path in sorted(folder.glob("*.csv*")):
        name = path.name.split(".csv")[0]
        traces[name] = scratch / name if path.suffix == ".xz" else path
        if path.suffix == ".xz":
            traces[name].write_bytes(lzma.decompress(path.read_bytes()))
    return traces


def table(title: str, results: Results, cell: Callable[..., object]) -> None:
    """`cell` takes the figures of one result as keywords."""
    cases = list(results["moorage"])
    rows = [
        [name, *(cell(**found[case]) if case in found else "failed" for case in cases)]
        for name, found in results.items()
    ]
    print_table(title, ["", *cases], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "fit", "threads", "scale"])
    parser.add_argument("--traces", type=Path, default=BENCH / "traces", help="a folder of logs")
    parser.add_argument("--json", type=Path, help="also save the figures here")
    options = parser.parse_args()

    names = [name for name, (program, *_) in CONTENDERS.items() if shutil.which(program)]
    for name in CONTENDERS.keys() - names:
        print(f"{name} is left out: it is not installed", file=sys.stderr)
    rivals = [name for name in names if not name.startswith("moorage,")]
    scratch = tempfile.TemporaryDirectory()
    traces = unpacked(options.traces, Path(scratch.name))
    figures: dict[str, Results] = {}

    def run(part: str, who: list[str], requests: dict[str, str]) -> Results:
        figures[part] = {name: measure(name, requests) for name in who}
        return figures[part]

    if "speed" in options.parts:
        speed = run("speed", rivals, {name: f"speed:{path}" for name, path in traces.items()})
        table("Nanoseconds per allocation or free", speed, "{ns:.0f}".format)
        table(
            "Mapping calls once warm", {"moorage": speed["moorage"]}, "{warm_mapping_calls}".format
        )
    if "fit" in options.parts:
        fit = run("fit", rivals, {name: f"fit:{path}" for name, path in traces.items()})
        table(
            "Smallest limit that fits, over peak live bytes",
            fit,
            lambda fit: fit or "no limit tried fits",
        )
    if "threads" in options.parts:
        threads = run("threads", names, THREADS)
        table(
            "Million calls a second (p99)",
            threads,
            "{million_per_second:.1f} ({p99_ns:,} ns)".format,
        )
    if "scale" in options.parts:
        who = [name for name in ("moorage", "PyTorch") if name in names]
        scale = run("scale", who, {f"{count:,} blocks": f"scale:{count}" for count in BLOCKS})
        table(
            "Nanoseconds per call: busy thousand / any block",
            scale,
            "{busy_ns:.0f} / {any_ns:.0f}".format,
        )
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
