"""What `--lines` costs, beside PyTorch's memory history.

The targets are under 0.5 µs an allocation, and under 1% of a GPT-2 training step. Processes with
and without the record take turns of two steps, and each turn is compared with its neighbours.
"""

import argparse
from statistics import NormalDist, mean, median

from harness import Player, print_table, workload

WARM_UP = 3


def take_turns(players: list[Player], rounds: int) -> None:
    for _ in range(WARM_UP):
        for player in players:
            player.begin()
        for player in players:
            player.finish()
    for turn in range(rounds):
        for player in players[:: -1 if turn % 2 else 1]:
            player.play()
    for player in players:
        player.close()


def series(team: list[Player], figure: str) -> list[float]:
    """The team's mean in each round."""
    turns = zip(*(player.rounds[WARM_UP:] for player in team), strict=True)
    return [mean(one[figure] for one in turn) for turn in turns]


def change(before: list[Player], after: list[Player]) -> str:
    """The median change in a step's time, with its 95% interval."""
    pairs = zip(series(before, "step_s"), series(after, "step_s"), strict=True)
    changes = sorted(new / old - 1 for old, new in pairs)
    low = max(0, int(NormalDist(len(changes) / 2, len(changes) ** 0.5 / 2).inv_cdf(0.025)) - 1)
    return f"{median(changes):+.2%} ({changes[low]:+.2%} to {changes[-1 - low]:+.2%})"


def row(name: str, before: list[Player], after: list[Player]) -> list[str]:
    def added(figure: str) -> str:
        return f"{median(series(after, figure)) - median(series(before, figure)):+,.0f} ns"

    step = f"{median(series(before, 'step_s')) * 1000:.1f} ms"
    return [name, added("shallow"), added("deep"), f"{step} {change(before, after)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    rounds = parser.parse_args().rounds
    # All start at once, since importing takes long. Only four fit on the GPU while they train.
    ours = [Player(workload("recorded_steps", flags=flags)) for flags in [[], ["--lines"]] * 2]
    theirs = [Player(workload("recorded_steps", *words)) for words in ([], ["history"])]
    take_turns(ours, rounds)
    take_turns(theirs, max(6, rounds // 3))
    print_table(
        "What recording adds",
        ["", "An allocation and its free", "The same, 40 frames deeper", "A GPT-2 training step"],
        [
            row("moorage with `--lines`", ours[0::2], ours[1::2]),
            row("PyTorch with its memory history", theirs[:1], theirs[1:]),
            row("Nothing: a second process under moorage", ours[:1], ours[2:3]),
        ],
    )


if __name__ == "__main__":
    main()
