"""What a run's timeline costs on mixed_pipeline.py. The target is under 1%.

Separate runs differ by more than that. So four workers, two with a timeline and two without, stay
alive on one GPU and take turns at single rounds, each on a tenth of its memory. Only the worker
whose turn it is runs; the others are stopped, sampling thread and all. Both kinds have --log-dir's
pipes and publish for `moorage top`, whose own cost the last line bounds.
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

from harness import Player, print_table, workload

WARM_UP = 3


class Rival(Player):
    def __init__(self, logs: str, timeline: bool) -> None:
        arguments = [] if timeline else ["--no-timeline"]
        super().__init__(workload("pipeline_rounds", *arguments, flags=["--log-dir", logs]))
        self.timeline = timeline

    def signal(self, number: int) -> None:
        os.kill(self.rounds[0]["pid"], number)

    def take_turn(self) -> float:
        self.signal(signal.SIGCONT)
        self.play()
        self.signal(signal.SIGSTOP)
        return float(self.rounds[-1]["round_s"])


def take_turns(rivals: list[Rival], seconds: float) -> list[tuple[float, float]]:
    """For each turn of all the rivals, the mean seconds a round without and with a timeline."""
    order = random.Random(0)
    turns = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or len(turns) < WARM_UP + 2:
        times: dict[bool, list[float]] = {False: [], True: []}
        for rival in order.sample(rivals, len(rivals)):
            times[rival.timeline].append(rival.take_turn())
        turns.append((statistics.mean(times[False]), statistics.mean(times[True])))
    return turns[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of taking turns")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as logs:
        rivals = [Rival(logs, timeline) for timeline in (False, True, True, False)]
        for step in (Player.begin, Player.finish):
            for rival in rivals:
                step(rival)
        try:
            for rival in rivals:
                rival.signal(signal.SIGSTOP)
            turns = take_turns(rivals, seconds)
        finally:
            for rival in rivals:
                rival.signal(signal.SIGCONT)
                rival.close()
        files = list(Path(logs).glob("run-*/timeline-*.jsonl"))
        samples = sum(path.read_text().count('"sample"') for path in files)
    if len(files) != 2:
        raise SystemExit(f"two workers should have kept a timeline, but {len(files)} did")

    changes = [on / off - 1 for off, on in turns]
    margin = 1.96 * statistics.stdev(changes) / len(changes) ** 0.5
    medians = [f"{statistics.median(times) * 1000:.2f}" for times in zip(*turns, strict=True)]
    print_table(
        "The timeline's cost on mixed_pipeline.py (target: under 1%)",
        ["Round without, ms", "With, ms", "Mean change", "95% interval", "Turns", "Samples"],
        [[*medians, f"{statistics.mean(changes):+.2%}", f"±{margin:.2%}", len(turns), samples]],
    )
    timed = [one for rival in rivals if rival.timeline for one in rival.rounds[WARM_UP + 1 :]]
    share = sum(one["sampler_s"] for one in timed) / sum(one["round_s"] for one in timed)
    print(f"\nWith a timeline, the thread that samples and publishes used {share:.2%} of one CPU.")


if __name__ == "__main__":
    main()
