"""The columns for the libraries' own allocators and for RMM in docs/libraries.md."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).resolve().parents[1] / "programs/peer_features.py"


def features_of(allocator):
    done = subprocess.run([sys.executable, PROGRAM, allocator], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def test_the_libraries_own_allocators_lack_only_sharing():
    found = features_of("native")
    assert [name for name, works in found.items() if not works] == ["shares_with_cupy"], found


def test_what_works_on_rmms_hooks():
    pytest.importorskip("librmm")
    found = features_of("rmm")
    working = [name for name, works in found.items() if works]
    assert working == ["shares_with_cupy", "numba_ipc"], found
