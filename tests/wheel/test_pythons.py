"""Installs moorage for each interpreter in PYTHONS, and runs it there. See `make wheel-test`.

From 3.12 on they all get the one wheel in dist/. An older one builds this checkout's last commit
from a git URL.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
PYTHONS = list(dict.fromkeys(os.environ["PYTHONS"].split()))
# An install from git compiles everything.
pytestmark = pytest.mark.timeout(1200)


class Installation:
    def __init__(self, python, folder):
        subprocess.run([python, "-m", "venv", folder], check=True)
        self.folder = folder
        if self.run("python", "-c", "import sys; print(sys.version_info >= (3, 12))") == "True\n":
            wheels = list(SOURCE.glob("dist/moorage-*-cp312-abi3-*.whl"))
            assert len(wheels) == 1, "build the wheel with 3.12 or later: PYTHON=python3.12"
            source = wheels[0]
        else:
            source = f"git+{SOURCE.as_uri()}"
        install = [folder / "bin/pip", "install", "-q", "--no-compile", "--only-binary=numpy"]
        subprocess.run([*install, source, "numpy"], check=True)

    def run(self, *words):
        """With nothing on PATH but the installation, so with no compiler."""
        env = {"PATH": str(self.folder / "bin"), "MOORAGE_STATE_DIR": str(self.folder / "state")}
        done = subprocess.run(
            words, env=env, cwd=self.folder, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def simulate(self, *words):
        return self.run("moorage", "simulate", "dgx-1", "--", *words)


@pytest.fixture(scope="module", params=PYTHONS)
def installed(request, tmp_path_factory):
    return Installation(request.param, tmp_path_factory.mktemp("venv"))


def test_the_demos_jobs_run(installed):
    printed = installed.simulate("python", SOURCE / "examples/demo.py")
    assert printed.count("Failed in cuMemAlloc_v2: CUDA_ERROR_OUT_OF_MEMORY") == 1
    assert "Finished with right results in 1536 MiB" in printed
    assert printed.count("at the same address") == 8


LINES = """\
import json, moorage
def take(size):
    return moorage.Buffer(size)
kept = [take(1024), take(2048)]
kept.append(moorage.Buffer(512))
print(json.dumps(moorage.stats()["lines"]))
"""


def test_the_frames_are_read_as_the_running_python_lays_them_out(installed):
    printed = installed.simulate("moorage", "wrap", "--lines", "--", "python", "-c", LINES)
    assert json.loads(printed) == {"<string>:3": 3072, "<string>:5": 512}


NUMPY = """
import moorage._core, numpy
moorage._core.align_numpy(numpy._core._multiarray_umath._ARRAY_API)
arrays = [numpy.zeros(count) for count in range(1, 50)]
print({numpy._core.multiarray.get_handler_name(one) for one in arrays})
print({one.ctypes.data % 256 for one in arrays})
"""


def test_numpy_takes_the_memory_handler(installed):
    assert installed.run("python", "-c", NUMPY) == "{'moorage_aligned'}\n{0}\n"


def test_doctor_finds_every_feature(installed):
    report = json.loads(installed.simulate("moorage", "doctor", "--json"))
    levels = {check["topic"]: check["level"] for check in report["checks"]}
    features = ["memory", "workers", "simulator", "containers", "Python"]
    assert [levels[topic] for topic in features] == ["ok"] * len(features)
