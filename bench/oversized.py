"""Jobs larger than their limit: a warm step's time in each mode, over its time with room.

A job's limit is its peak with room, divided by the ratio. Runs take the GPU one at a time. The next
few are started early, so that their imports cost the GPU no time. The link is measured after each.
"""

import argparse
import contextlib
import json
import math
import os
import select
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import BENCH, print_table

WORKLOADS = BENCH / "workloads/oversized"
RATIOS = (1.25, 1.5, 2.0)
MODES = ("overflow", "paged")
#: `native` has room and no moorage. `room-MODE` has room and moorage.
COLUMNS = ("native", "room-overflow", "room-paged", "by-hand", "recompute", *MODES)
SECONDS_TO_IMPORT = 300

#: What each run printed, by its name. A run that failed has only "failure".
Outcomes = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Job:
    command: str
    #: More arguments for the columns that are edits by hand. These are slow, and learn nothing.
    edits: Mapping[str, str] = field(default_factory=dict)
    #: How far, relatively, results may be from those with room, if the kernels are not repeatable.
    tolerance: float = 0
    #: False if its results differ from run to run even with room.
    is_repeatable: bool = True
    is_timed: bool = True


JOBS = {
    "cluster_rows": Job("cluster_rows.py", {"by-hand": "--by-hand --steps 2"}),
    "one_array": Job("cluster_rows.py --one-array"),
    "staged_models": Job("staged_models.py --steps 4", {"by-hand": "--by-hand --steps 1"}),
    "train_llm": Job(
        "train_llm.py",
        {"by-hand": "--by-hand offload --steps 2", "recompute": "--by-hand checkpoint"},
        tolerance=1e-3,
    ),
    "generate_llm": Job(
        "generate_llm.py --steps 4",
        {"by-hand": "--by-hand {limit} --steps 1"},
        is_repeatable=False,
    ),
    "train_exact": Job("train_llm.py --exact --steps 6", is_timed=False),
    "generate_exact": Job("generate_llm.py --exact --steps 4", is_timed=False),
}


@dataclass(frozen=True)
class Run:
    job: str
    column: str = ""
    ratio: float | None = None  # None if the limit plays no part.

    @staticmethod
    def of(job: str, column: str, ratio: float) -> "Run":
        is_limited = column in MODES or "{limit}" in JOBS[job].edits.get(column, "")
        return Run(job, column, ratio if is_limited else None)

    @property
    def name(self) -> str:
        return "_".join(filter(None, [self.job, self.column, self.ratio and f"{self.ratio:g}"]))

    def command(self, outcomes: Outcomes, args: argparse.Namespace) -> list[str]:
        job = JOBS[self.job]
        limit = int(outcomes[native(self.job)]["peak_bytes"] / self.ratio) if self.ratio else 0
        script, *words = f"{job.command} {job.edits.get(self.column, '')}".format(
            limit=limit
        ).split()
        program = [sys.executable, str(WORKLOADS / script), *words, "--wait"]
        mode = self.column.removeprefix("room-")
        if mode not in MODES:
            return program
        flags = ["--memory", mode, *(["--pool-limit", str(limit)] if limit else [])]
        flags += shlex.split(args.flags.replace("{run}", self.name))
        steps = ["--steps", str(args.steps)] if args.steps else []
        return ["moorage", "wrap", *flags, "--", *program, *steps]


def native(job: str) -> str:
    return Run(job, "native").name


def chosen_runs(args: argparse.Namespace, outcomes: Outcomes) -> Iterator[Run]:
    """Those with room come first, since the limits follow from their peaks."""
    for job in args.jobs:
        if "native" in args.columns or "step_s" not in outcomes.get(native(job), {}):
            yield Run(job, "native")
    for ratio in args.ratios:
        for job in args.jobs:
            roomy = ("room-overflow", "room-paged") if JOBS[job].is_timed else ()
            applicable = (*roomy, *JOBS[job].edits, *MODES)
            yield from (Run.of(job, one, ratio) for one in args.columns if one in applicable)


class Waiting:
    """A run's process, which imports its libraries and then waits for its turn."""

    def __init__(self, command: Sequence[str], log: Path) -> None:
        self.log = log
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )

    def outcome(self, seconds: float) -> dict[str, Any]:
        try:
            if not select.select([self._process.stdout], [], [], SECONDS_TO_IMPORT)[0]:
                return {"failure": "did not start"}
            start = time.monotonic()
            output, _ = self._process.communicate("go\n", timeout=seconds)
        except subprocess.TimeoutExpired:
            return {"failure": f"stopped after {seconds:g} s"}
        finally:
            self.end()
        if self._process.returncode != 0:
            return {"failure": f"status {self._process.returncode}"}
        printed: dict[str, Any] = json.loads(output.splitlines()[-1])
        return printed | {"wall_s": round(time.monotonic() - start, 1)}

    def end(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


@contextlib.contextmanager
def link_gauge() -> Iterator[Callable[[], dict[str, Any]]]:
    """Gives a function that measures the link, for an outcome's "gpu" and "rates"."""
    command = [sys.executable, str(WORKLOADS / "link_rate.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as gauge:

        def measure() -> dict[str, Any]:
            assert gauge.stdout is not None
            print(file=gauge.stdin, flush=True)
            return dict(json.loads(gauge.stdout.readline()))

        yield measure


def play(runs: deque[Run], outcomes: Outcomes, args: argparse.Namespace) -> Iterator[Run]:
    """Yields each run once its outcome has been added."""
    started: dict[Run, Waiting] = {}
    deadline = time.monotonic() + args.total_seconds
    try:
        while runs and time.monotonic() < deadline:
            for run in list(runs)[: args.ahead + 1]:
                has_limit = not run.ratio or "peak_bytes" in outcomes.get(native(run.job), {})
                if has_limit and run not in started:
                    log = args.logs / f"{run.name}.log"
                    started[run] = Waiting(run.command(outcomes, args), log)
            run = runs.popleft()
            if run not in started:
                outcomes[run.name] = {"failure": "no run with room"}
            else:
                seconds = min(args.seconds, deadline - time.monotonic())
                outcomes[run.name] = started[run].outcome(seconds)
                if "failure" in outcomes[run.name]:
                    print(
                        *started[run].log.read_text(errors="replace").splitlines()[-30:], sep="\n"
                    )
            yield run
    finally:
        for process in started.values():
            process.end()
    if runs:
        print("No time was left for:", *(run.name for run in runs))


def slowdown(run: Run, outcomes: Outcomes) -> float | None:
    own, base = (outcomes.get(name, {}).get("step_s") for name in (run.name, native(run.job)))
    return own / base if own and base else None


def first_difference(run: Run, outcomes: Outcomes) -> int | None:
    """The first step whose result is not that with room. Both runs must have finished."""
    if not JOBS[run.job].is_repeatable:
        return None
    tolerance = JOBS[run.job].tolerance
    bases = outcomes[native(run.job)]["results"]
    for step, (own, base) in enumerate(zip(outcomes[run.name]["results"], bases, strict=False)):
        if not (math.isclose(own, base, rel_tol=tolerance) if tolerance else own == base):
            return step
    return None


def cell(run: Run, outcomes: Outcomes) -> str:
    outcome, ratio = outcomes.get(run.name, {}), slowdown(run, outcomes)
    if ratio is None:
        return str(outcome.get("failure", ""))
    if (step := first_difference(run, outcomes)) is not None:
        return f"{ratio:.2f}, RESULTS DIFFER from step {step}"
    if not JOBS[run.job].is_timed:
        return "" if run.column == "native" else "identical"
    return f"{outcome['step_s']:.3f} s" if run.column == "native" else f"{ratio:.2f}"


def traffic(run: Run, outcomes: Outcomes) -> str:
    each = outcomes.get(run.name, {}).get("each_step")
    if not each:
        return ""
    moved = (each[f"paged_{way}_bytes"] / 2**30 for way in ("in", "out"))
    return "{:.2f} in, {:.2f} out; ".format(*moved) + f"{each['stalled_seconds']:.3f} s"


def link(run: Run, outcomes: Outcomes) -> str:
    rates = outcomes.get(run.name, {}).get("rates", {})
    return "/".join(f"{rate / 1e9:.0f}" for rate in rates.values())


def link_summary(outcomes: Outcomes) -> str:
    measured = [outcome for outcome in outcomes.values() if "rates" in outcome]
    if not measured:
        return ""
    ways = {way: [one["rates"][way] / 1e9 for one in measured] for way in measured[0]["rates"]}
    return f"{measured[0]['gpu']}, GB/s each way: " + ", ".join(
        f"{way} {statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"
        for way, rates in ways.items()
    )


def line(run: Run, outcomes: Outcomes) -> str:
    outcome = outcomes[run.name]
    if "failure" in outcome:
        return f"{run.name}: FAILED, {outcome['failure']}"
    parts = [cell(run, outcomes), f"link {link(run, outcomes)}", traffic(run, outcomes)]
    parts.append(f"steps {outcome['steps_s']}")
    return f"{run.name}: " + " | ".join(filter(None, parts)) + f" | {outcome['wall_s']} s in all"


def ratios_in(outcomes: Outcomes) -> list[float]:
    names = [name for name in outcomes if name.rpartition("_")[0].endswith(MODES)]
    return sorted({float(name.rpartition("_")[2]) for name in names})


def print_tables(outcomes: Outcomes) -> None:
    def table(title: str, columns: Sequence[str], ratio: float, text: Any = cell) -> None:
        rows = [
            [job, *(text(Run.of(job, one, ratio), outcomes) for one in columns)] for job in JOBS
        ]
        if rows := [row for row in rows if any(row[1:])]:
            print_table(title, ["Job", *columns], rows)

    print("\n" + link_summary(outcomes))
    table("With room: a warm step, and its time in each mode over that", COLUMNS[:3], 1)
    for ratio in ratios_in(outcomes):
        table(f"At {ratio:g} times the limit: a warm step over that with room", COLUMNS[3:], ratio)
        table("GiB moved, and time stalled, in each warm step", MODES, ratio, traffic)
        table("The link after each run, in GB/s out, in and both at once", MODES, ratio, link)


def draw(outcomes: Outcomes, image: Path) -> None:
    from chart import draw_slowdowns

    jobs = [name for name, job in JOBS.items() if job.is_timed and native(name) in outcomes]
    panels = {
        f"At {ratio:g} times the limit": {
            column: {job: slowdown(Run.of(job, column, ratio), outcomes) for job in jobs}
            for column in ("paged", "overflow", "by-hand")
        }
        for ratio in ratios_in(outcomes)
    }
    draw_slowdowns(panels, image)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="*", choices=JOBS, default=list(JOBS), help="none only reports")
    add("--columns", nargs="+", choices=COLUMNS, default=COLUMNS, help="native is run if missing")
    add("--ratios", nargs="+", type=float, default=RATIOS, help="peaks over limits")
    add("--steps", type=int, help="steps of each run under moorage")
    add("--flags", default="", help="more options for `moorage wrap`; {run} is the run's name")
    add("--seconds", type=float, default=120, help="time limit of each run, after its imports")
    add("--total-seconds", type=float, default=math.inf, help="time limit of them all")
    add("--ahead", type=int, default=3, help="runs to start early")
    add("--json", type=Path, help="file of outcomes, which this call adds to")
    add("--merge", nargs="+", type=Path, default=[], help="such files from other calls, to read")
    add("--logs", type=Path, help="folder for each run's standard error")
    add("--chart", type=Path, help="image to draw")
    return parser.parse_args()


def measure_all(runs: deque[Run], outcomes: Outcomes, args: argparse.Namespace) -> bool:
    """False if any run fails, or gives other results than with room."""
    failed = False
    with link_gauge() as measure_link:
        for run in play(runs, outcomes, args):
            outcomes[run.name] |= measure_link()
            print(line(run, outcomes), flush=True)
            if args.json:
                args.json.write_text(json.dumps(outcomes, indent=1) + "\n")
            is_compared = slowdown(run, outcomes) is not None
            failed |= "failure" in outcomes[run.name]
            failed |= is_compared and first_difference(run, outcomes) is not None
    return not failed


def main() -> int:
    args = arguments()
    args.logs = args.logs or Path(tempfile.mkdtemp(prefix="oversized-"))
    args.logs.mkdir(parents=True, exist_ok=True)
    outcomes: Outcomes = {}
    for path in [*args.merge, *([args.json] if args.json and args.json.exists() else [])]:
        outcomes |= json.loads(path.read_text())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the waiting runs are ended.

    runs = deque(dict.fromkeys(chosen_runs(args, outcomes)))
    failed = bool(runs) and not measure_all(runs, outcomes, args)
    print_tables(outcomes)
    if args.chart:
        draw(outcomes, args.chart)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
