"""What the GPU benchmarks share: running programs with and without moorage, and printing tables."""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent


def workload(name: str, *arguments: str, flags: Sequence[str] | None = None) -> list[str]:
    """The command for a workload: under `moorage run FLAGS`, or on its own if `flags` is None."""
    command = [sys.executable, str(BENCH / "workloads" / f"{name}.py"), *arguments]
    return (
        command if flags is None else ["moorage", "run", "--workers", "1", *flags, "--", *command]
    )


def result_of(command: Sequence[str]) -> Any:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


class Player:
    """A workload that runs a round on request, so that rivals can take turns on one GPU."""

    def __init__(self, command: Sequence[str]) -> None:
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.rounds: list[Any] = []

    def begin(self) -> None:
        print(file=self._process.stdin, flush=True)

    def finish(self) -> None:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self._process.args} ended early")
        self.rounds.append(json.loads(line))

    def play(self) -> None:
        self.begin()
        self.finish()

    def close(self) -> None:
        self._process.communicate()


def print_table(title: str, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as the docs have it."""
    print(f"\n{title}\n")
    for row in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
