"""Machine files at their stated limits are read, and those past them are refused."""

import json

import pytest


def gpus(count, slices=0):
    return [
        {
            "uuid": f"GPU-{gpu:x}",
            "mig": [{"uuid": f"MIG-{gpu:x}-{gi:x}", "gi": gi} for gi in range(slices)],
        }
        for gpu in range(count)
    ]


def plan(cli, tmp_path, machine, *flags, **options):
    (path := tmp_path / "machine.json").write_text(json.dumps(machine, separators=",:"))
    return cli("plan", "--json", "--machine", path, *flags, **options)


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"gpus": gpus(1025)}, "at most 1024"),
        ({"gpus": gpus(17, 64)}, "within 1024 slices in all"),
        ({"gpus": [{}] * 300_000}, "over 20000 objects"),
        ({"nics": [{"name": "a", "nearest_gpus": "0-16383"}]}, "within 8192 GPUs"),
        ({"name": json.loads("[" * 17 + "]" * 17)}, "nests over 16 deep"),
        ({"cpus": "0-16384"}, "up to 16383"),
        ({"name": "a" * (1 << 20)}, "over 1.00 MiB"),
    ],
    ids=["gpus", "slices", "objects", "nics", "nesting", "cpus", "bytes"],
)
def test_a_machine_past_a_limit_is_refused(cli, tmp_path, fields, refusal):
    assert refusal in plan(cli, tmp_path, {"cpus": "0", "gpus": []} | fields, status=2).stderr


def test_a_machine_at_the_limits_is_planned_for(cli, tmp_path):
    machine = {"cpus": ",".join(["0-16383"] * 50_000), "gpus": gpus(1024)}
    workers = json.loads(plan(cli, tmp_path, machine, "--devices=960-1023").stdout)["workers"]
    assert (workers[-1]["device"]["uuid"], workers[-1]["cpus"]) == ("GPU-3ff", "0-16383")
