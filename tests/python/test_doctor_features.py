"""What `moorage doctor` says of an installation that lacks something."""

import json
import shutil
import subprocess
from pathlib import Path

import moorage
import pytest


@pytest.fixture
def prefix(cli, tmp_path):
    """A copy of the installation without its Python package."""
    (tmp_path / "bin").mkdir()
    shutil.copy(cli.path, tmp_path / "bin")
    for name in "lib", "libexec":
        shutil.copytree(Path(moorage.__path__[0], name), tmp_path / "lib/moorage" / name)
    return tmp_path


def checks(cli, prefix, status):
    words = [cli.path, "simulate", "wsl2", "--", prefix / "bin/moorage", "doctor", "--json"]
    done = subprocess.run(words, env=cli.environment(), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return {one["topic"]: (one["level"], one["text"]) for one in json.loads(done.stdout)["checks"]}


def test_no_python_package_is_no_problem(cli, prefix):
    found = checks(cli, prefix, status=0)
    assert [found[topic][0] for topic in ("memory", "workers", "simulator")] == ["ok"] * 3
    assert found["Python"][0] == "note" and "Install moorage with pip" in found["Python"][1]
    assert "PyTorch" not in found


@pytest.mark.parametrize(
    ("topic", "file"),
    [
        ("memory", "lib/libmoorage_guard.so"),
        ("workers", "libexec/keeper"),
        ("containers", "lib/libmoorage_entry.so"),
    ],
)
def test_a_lost_file_is_named_with_the_remedy(cli, prefix, topic, file):
    (prefix / "lib/moorage" / file).unlink()
    level, text = checks(cli, prefix, status=1)[topic]
    assert level == "problem" and f"{file} is not there; install moorage again" in text
