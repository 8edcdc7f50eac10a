"""The tarball's CDI file, with the bare root for an image."""

import json
import os
import subprocess

import pytest
from container_support import container

SIMULATED = {
    "MOORAGE_SIMULATE": "wsl2",
    "LD_LIBRARY_PATH": "/run/moorage/lib/moorage/lib/simulator",
    "MOORAGE_OPTIONS": "--pool-limit 64MiB --memory paged",
}


@pytest.fixture
def run(root, folder, program, tmp_path):
    env = {"MOORAGE_STATE_DIR": str(tmp_path / "state")}
    cdi = json.loads(subprocess.check_output([folder / "bin/moorage", "cdi"], env=env))

    def run(env=None):
        words = [
            *container(cdi, root=root, env=SIMULATED | (env or {})),
            program,
            "96",
        ]
        return subprocess.run(words, input="", capture_output=True, text=True, timeout=60)

    return run


def test_an_unchanged_program_gets_the_options(run):
    done = run()
    assert (done.returncode, done.stdout) == (0, "96 MiB are right\n")
    assert "paging begins" in done.stderr and done.stderr.count("\n") == 1
    assert "cuMemAlloc gave 2" in run({"MOORAGE_OPTIONS": "--pool-limit 64MiB"}).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_with_another_users_state_it_pages_and_says_that_it_takes_no_turns(run, tmp_path):
    os.chown(tmp_path / "state", 54321, 54321)
    done = run()
    assert (done.returncode, done.stdout) == (0, "96 MiB are right\n")
    assert done.stderr.count("takes no turns") == 1
