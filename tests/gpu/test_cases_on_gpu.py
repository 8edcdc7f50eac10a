"""The cases that suit a real GPU pass there as on the simulator, alone and wrapped.

Two cannot pass even alone there. The driver's own threads outlive `main_pthread_exit`, and the
driver has cancellation points, at which the threads of `signals_and_cancels` stop.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[1] / "cases/programs"
SMALL = [
    "cancel_thread",
    "error_709",
    "exit_in_every_order",
    "ipc_after_free",
    "ipc_exporter_stopped",
    "ipc_other_network_namespace",
    "ipc_shows_other_blocks",
    "only_created_contexts",
    "overlong_copy",
    "overlong_copy_to_import",
    "random_calls",
    "random_mappings",
    "release_after_reset",
]
#: They are sized for an empty GPU of 80 GB.
LARGE = [
    "busy_job_loses_pages",
    "capture_without_guard",
    "endless_kernel",
    "free_during_capture",
    "free_then_hand_over",
    "holes",
    "importer_context_ends",
    "stream_per_task",
    "work_at_exit",
]


@pytest.mark.parametrize(
    "name", [*SMALL, *(pytest.param(name, marks=pytest.mark.whole_gpu) for name in LARGE)]
)
def test_a_case(name):
    done = subprocess.run(
        [sys.executable, FOLDER / f"{name}.py"],
        env=os.environ | {"CASE_ON_GPU": "1"},
        capture_output=True,
        text=True,
    )
    if "cannot tell: this user cannot" in done.stdout:
        pytest.skip(done.stdout.strip())
    assert done.returncode == 0, done.stdout + done.stderr
