"""Each file in tests/cases is a correct program, or several, that moorage must not disturb."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CASES = sorted(path for path in ROOT.glob("tests/cases/*/*.py") if path.stem != "common")


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_case(cli, case):
    done = subprocess.run(
        [sys.executable, case], cwd=ROOT, env=cli.environment(), capture_output=True, text=True
    )
    if "cannot tell: this user cannot" in done.stdout:
        pytest.skip(done.stdout.strip())
    assert done.returncode == 0, done.stdout + done.stderr
