"""The tarball in dist/, with a PyTorch whose environment has no moorage.

TARBALL_PYTHON names that Python, if moorage is installed for the one that runs the tests.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.whole_gpu

GiB = 1 << 30
SERVER = """
import importlib.util, sys, torch
assert importlib.util.find_spec("moorage") is None, "set TARBALL_PYTHON"
weights = [torch.randn(8192, 8192, device="cuda") for _ in range(12)]
question = torch.randn(16, 8192, device="cuda")
for line in sys.stdin:
    print(sum((question @ one).double().sum() for one in weights).item(), flush=True)
"""


def used_bytes():
    words = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(words).split())) << 20


@pytest.mark.parametrize(
    ("flags", "held"),
    [([], 3 * GiB), (["--memory=paged", "--pool-limit=2GiB"], 1.5 * GiB)],
    ids=["whole", "paged"],
)
def test_pytorch_sleeps_and_wakes(tmp_path, flags, held):
    tarballs = list(Path(__file__).resolve().parents[2].glob("dist/moorage-*-linux-*.tar.gz"))
    if not tarballs:
        pytest.skip("run `make tarball` first")
    subprocess.run(["tar", "xf", tarballs[0], "--strip-components=1"], cwd=tmp_path, check=True)
    moorage = tmp_path / "bin/moorage"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    python = os.environ.get("TARBALL_PYTHON", sys.executable)
    words = [moorage, "wrap", *flags, "--", python, "-c", SERVER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, cwd=tmp_path, env=env, text=True, **pipes) as server:

        def ask():
            print(file=server.stdin, flush=True)
            return float(server.stdout.readline())

        def command(name):
            subprocess.run([moorage, name, str(server.pid)], env=env, check=True, timeout=120)

        answer = ask()
        for wake in ask, lambda: command("wake"):
            command("sleep")
            asleep = used_bytes()
            wake()
            assert used_bytes() - asleep >= 0.9 * held
            assert ask() == answer
    assert server.returncode == 0
