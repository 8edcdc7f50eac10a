"""Unchanged Python programs with and without moorage. Name parts to run only those."""

import sys
from itertools import combinations, product
from statistics import median

from harness import BENCH, Player, print_table, result_of, workload


def pipeline() -> None:
    runs = {
        "plain, with --release": result_of(workload("mixed_pipeline", "--release")),
        "moorage": result_of(workload("mixed_pipeline", flags=[])),
    }
    plain = runs["plain, with --release"]["round_s"]
    rows = [
        [name, run["unique"], run["round_s"], f"{run['round_s'] / plain:.2f}"]
        for name, run in runs.items()
    ]
    print_table("mixed_pipeline.py", ["", "unique", "Seconds a round", "Ratio"], rows)


def calls() -> None:
    """One process can be faster than the next all its life, so each allocator gets several."""
    commands = {
        "native": workload("empty_calls"),
        "moorage": workload("empty_calls", flags=[]),
        "RMM's hooks": workload("empty_calls", "rmm"),
    }
    teams = {name: [Player(command) for _ in range(9)] for name, command in commands.items()}
    order = [player for rivals in zip(*teams.values(), strict=True) for player in rivals]
    for _ in range(11):
        for player in order:
            player.play()

    def times(name: str, library: str) -> list[float]:
        return [median(r[library] for r in player.rounds) for player in teams[name]]

    def cell(name: str, library: str) -> str:
        own = times(name, library)
        ratio = median(own) / median(times("native", library))
        return f"{median(own):.0f} ns ({ratio:.3f}); {min(own):.0f} to {max(own):.0f}"

    rows = [[name, cell(name, "torch"), cell(name, "cupy")] for name in teams]
    print_table("One call and its free", ["", "torch.empty", "cupy.empty"], rows)
    for player in order:
        player.close()


def _difference(base: Player, other: Player) -> float:
    """The largest relative difference between the results of their first rounds."""
    pairs = zip(base.rounds[0]["results"], other.rounds[0]["results"], strict=True)
    return max(abs(a - b) / abs(a) for a, b in pairs)


def _compare(name: str, base: Player, other: Player) -> list[object]:
    """Takes turns; the first two rounds of each warm up."""
    while len(other.rounds) < 9:
        for player in (base, other):
            player.play()
    base_s, other_s = (median(r["step_s"] for r in p.rounds[-7:]) for p in (base, other))
    growths = other.rounds[-1]["driver_calls"] - other.rounds[-8]["driver_calls"]
    times = [f"{seconds * 1000:.2f}" for seconds in (base_s, other_s)]
    return [name, *times, f"{other_s / base_s:.3f}", f"{_difference(base, other):.2g}", growths]


COMPARISON = ["Ratio", "Results differ by", "Mapping calls in 7 warm rounds"]


def models() -> None:
    jobs = ["gpt2_train", "gpt2_generate", "resnet50", "resnet50_deterministic", "gpt2_compiled"]
    pairs = {job: [Player(workload("models", job, flags=f)) for f in (None, [])] for job in jobs}
    # Compiling takes a minute of CPU, so both do it at once, before anything is timed.
    for step in (Player.begin, Player.finish):
        for player in pairs["gpt2_compiled"]:
            step(player)
    rows = []
    for job, (native, ours) in pairs.items():
        rows.append(_compare(job, native, ours))
        native.close()
        ours.close()
    print_table("Milliseconds a step", ["", "Native", "moorage", *COMPARISON], rows)


def noise() -> None:
    """How far ResNet-50's losses vary by themselves, when cuDNN may pick any algorithm."""
    native, ours = (
        [Player(workload("models", "resnet50", flags=f)) for _ in range(4)] for f in (None, [])
    )
    # One at a time: a rival on the GPU would disturb cuDNN's timing, and so add to the noise.
    for pair in zip(native, ours, strict=True):
        for player in pair:
            player.play()
            player.close()
    groups = {
        "native and native": list(combinations(native, 2)),
        "native and moorage": list(product(native, ours)),
        "moorage and moorage": list(combinations(ours, 2)),
    }
    rows = []
    for name, pairs in groups.items():
        differences = [_difference(*pair) for pair in pairs]
        rows.append(
            [name, len(pairs), *(f"{pick(differences):.2%}" for pick in (min, median, max))]
        )
    heading = ["Runs", "Pairs", "Least", "Median", "Most"]
    print_table("ResNet-50: the largest difference in ten losses", heading, rows)


def tight() -> None:
    roomy = Player(workload("models", "gpt2_train", flags=[]))
    roomy.play()
    roomy.play()  # By now the optimiser has its state.
    limit = str(int(roomy.rounds[-1]["peak_bytes"] * 1.05))
    limited = Player(workload("models", "gpt2_train", flags=["--pool-limit", limit]))
    heading = ["", "No limit", "1.05 times its peak", *COMPARISON]
    print_table("Milliseconds a step", heading, [_compare("gpt2_train", roomy, limited)])
    roomy.close()
    limited.close()


def jax() -> None:
    """Alone and wrapped by turns. JAX alone takes most of the GPU, so they cannot both be up."""
    folder = BENCH.parent / "tests/programs/ordinary"
    rows = []
    for name, repeats in ("jax_defaults", 5), ("flax_train", 2):
        program = [sys.executable, str(folder / f"{name}.py")]
        pairs = [
            [result_of([*front, *program]) for front in ([], ["moorage", "wrap", "--"])]
            for _ in range(repeats)
        ]
        for figure in ("step_ms", "op_by_op_ms"):
            times = [[(run | run["info"]).get(figure) for run in pair] for pair in pairs]
            if times[0][0] is not None:
                alone, ours = map(median, zip(*times, strict=True))
                rows.append([name, figure, f"{alone:.3f}", f"{ours:.3f}", f"{ours / alone:.3f}"])
    print_table("Milliseconds a step", ["", "", "JAX alone", "moorage", "Ratio"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pipeline, calls, models, noise, tight, jax)}
    for name in sys.argv[1:] or parts:
        parts[name]()
