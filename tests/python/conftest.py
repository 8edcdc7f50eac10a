"""Fixtures that run the `moorage` command, alone or on a simulated machine."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import moorage
import pytest
from commons_support import Lab, why_no_users
from neighbour_support import Gpu

MACHINES = Path(__file__).resolve().parents[2] / "machines"

# What a developer's shell or a CI job may have set, and would change a placement.
PLACING = re.compile(
    r"MOORAGE_.*|SLURM_.*|OMPI_.*|FLUX_.*|MV2_.*|PET_.*|PMIX_.*|PMI_.*|PALS_.*|MPI_LOCAL.*|TORCHELASTIC_.*|MASTER_(ADDR|PORT)"
    r"|.*_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|CUDA_MPS_.*|(LOCAL_)?(RANK|WORLD_SIZE)|.*_NUM_THREADS"
)


def pytest_configure():
    """A background job ignores these, and so would the jobs under test. A handler ends at exec."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


class Command:
    """The `moorage` command that belongs to the imported package.

    Each method takes `env`, variables to add (or with None, to remove), and passes other keywords
    to `subprocess`. Those that wait capture text and, unless `status` is None, assert the status.
    """

    def __init__(self, state):
        self.state = state
        package = Path(moorage.__file__).absolute().parent
        candidates = [
            package.parent / "bin/moorage",
            Path(sysconfig.get_path("scripts"), "moorage"),
        ]
        self.path = next((str(c) for c in candidates if c.exists()), None) or shutil.which(
            "moorage"
        )
        assert self.path, f"no moorage command was found for {package}"

    def environment(self, env=None):
        variables = {
            name: value for name, value in os.environ.items() if not PLACING.fullmatch(name)
        }
        variables["PATH"] = os.pathsep.join(
            [*map(os.path.dirname, (self.path, sys.executable)), variables["PATH"]]
        )
        if "PYTHONPATH" in variables:  # So that a test may change directory.
            folders = variables["PYTHONPATH"].split(os.pathsep)
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders))
        variables.update({"MOORAGE_STATE_DIR": self.state}, **(env or {}))
        return {name: str(value) for name, value in variables.items() if value is not None}

    def start(self, *words, env=None, **options):
        """Start `moorage WORDS...` and return its Popen."""
        return subprocess.Popen([self.path, *map(str, words)], env=self.environment(env), **options)

    def __call__(self, *words, env=None, status=0, timeout=120, **options):
        """Run `moorage WORDS...`."""
        done = subprocess.run(
            [self.path, *map(str, words)],
            env=self.environment(env),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            **options,
        )
        assert status in (None, done.returncode), (
            f"status {done.returncode} from {words}\n{done.stdout}\n{done.stderr}"
        )
        return done

    def on(self, machine, *words, **options):
        """Run `moorage WORDS...` on a simulated machine."""
        return self("simulate", machine, "--", self.path, *words, **options)

    def python(self, machine, code, *arguments, **options):
        """Run Python code on a simulated machine, with no launcher."""
        return self("simulate", machine, "--", sys.executable, "-c", code, *arguments, **options)

    def workers(self, machine, code, *flags, **options):
        """Run Python code under `moorage run FLAGS...` on a simulated machine."""
        return self.on(machine, "run", *flags, "--", sys.executable, "-c", code, **options)

    def plan(self, machine, *flags, **options):
        """The plan for a simulated machine, found through its stand-in drivers."""
        return json.loads(self.on(machine, "plan", "--json", *flags, **options).stdout)


@pytest.fixture(scope="session")
def cli():
    """Tests that run at the same time must not find each other's jobs and claims."""
    with tempfile.TemporaryDirectory(prefix="moorage-", ignore_cleanup_errors=True) as state:
        yield Command(state)


@pytest.fixture
def gpu(cli, tmp_path):
    """A simulated GPU for several programs."""
    with contextlib.closing(Gpu(cli, tmp_path)) as shared:
        yield shared


@pytest.fixture(scope="session")
def _other_users(cli):
    if reason := why_no_users(cli):
        pytest.skip(reason)


@pytest.fixture
def lab(cli, _other_users):
    """A simulated GPU and a commons for several users. They could not enter `tmp_path`."""
    with (
        tempfile.TemporaryDirectory(prefix="moorage-lab-", dir="/tmp") as folder,
        contextlib.closing(Lab(cli, Path(folder))) as shared,
    ):
        yield shared


@pytest.fixture
def machine_file(tmp_path):
    """Write a built-in machine, after `change(machine)` and with `fields` replaced, to a file."""

    def write(name="dgx-1", change=None, **fields):
        machine = json.loads((MACHINES / f"{name}.json").read_text()) | fields
        if change:
            change(machine)
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(machine, indent=2))
        return path

    return write
