"""Whole programs under the Arm tarball's binaries. `make aarch64` runs these in Arm's Python."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import moorage
import pytest

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"
DRIVER = Path(moorage.__path__[0], "lib/simulator/libcuda.so.1")


@pytest.fixture
def wrap_on(tmp_path):
    def wrap_on(machine, *words):
        command = ["moorage", "simulate", machine, "--", "moorage", "wrap", *words]
        env = os.environ | {"MOORAGE_STATE_DIR": str(tmp_path / "state")}
        return subprocess.run(command, env=env, input="\n", capture_output=True, text=True)

    return wrap_on


@pytest.fixture(scope="module")
def holds_blocks(tmp_path_factory):
    program = tmp_path_factory.mktemp("programs") / "holds_blocks"
    subprocess.run(["cc", "-O1", PROGRAMS / "holds_blocks.c", DRIVER, "-o", program], check=True)
    return program


def test_this_is_arm_with_the_pages_that_were_asked_for():
    assert platform.machine() == "aarch64"
    assert os.sysconf("SC_PAGESIZE") == int(os.environ["QEMU_PAGESIZE"])


@pytest.mark.parametrize("memory", ["overflow", "paged", "device"])
def test_a_c_program_outgrows_its_limit_only_with_paging(wrap_on, holds_blocks, memory):
    done = wrap_on("wsl2", "--pool-limit=64MiB", "--memory", memory, "--", holds_blocks, "96")
    if memory == "device":
        assert done.returncode == 1 and "cuMemAlloc gave 2" in done.stderr
    else:
        assert (done.returncode, done.stdout) == (0, "96 MiB are right\n" * 2), done.stderr


@pytest.mark.parametrize("memory", ["device", "system"])
def test_python_knows_the_lines_that_hold_its_memory(wrap_on, memory):
    code = "import json, moorage\nkept = moorage.Buffer(1024)\nprint(json.dumps(moorage.stats()))"
    done = wrap_on(
        "dgx-spark-gb10", "--lines", "--memory", memory, "--", sys.executable, "-c", code
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["lines"] == {"<string>:2": 1024}
