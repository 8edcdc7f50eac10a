"""The columns for the libraries' own allocators and for RMM in docs/guides/libraries.md."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).resolve().parents[1] / "programs/peer_features.py"

# Whether each works on the library's own allocator, and on RMM's hooks.
FEATURES = {
    "shares_with_cupy": ("no", "yes"),
    "buffers_cross": ("yes", "yes"),
    "statistics": ("yes", "no"),
    "snapshot": ("yes", "no"),
    "history": ("yes", "no"),
    "empty_cache": ("yes", "no"),
    "profiler": ("yes", "no"),
    "out_of_memory": ("yes", "no"),
    "observers": ("yes", "no"),
    "fraction": ("yes", "no"),
    "cudnn_benchmark": ("yes", "no"),
    "record_stream": ("yes", "no"),
    "graph_pools": ("yes", "no"),
    "reduce_overhead": ("yes", "no"),
    "mem_pool": ("yes", "no"),
    "sharing": ("yes", "no"),
    "cupy_default_pool": ("yes", "no"),
    "cupy_out_of_memory": ("yes", "no"),
    "cupy_allocating_stream": ("yes", "yes"),
    "cupy_destroyed_streams": ("no", "yes"),
    "cupy_graph": ("no", "no"),
    "numba_kernel": ("yes", "yes"),
    "numba_memory_info": ("yes", "no"),
    "numba_ipc": ("yes", "yes"),
    "device_buffer": ("yes", "yes"),
    "jax_takes_turns": ("no", "no"),
}
# These fill the GPU, or read how much of it is free.
ALONE = {"jax_takes_turns", "cupy_destroyed_streams"}
CASES = [
    pytest.param(name, allocator, answer, marks=[pytest.mark.whole_gpu] if name in ALONE else [])
    for name, answers in FEATURES.items()
    for allocator, answer in zip(("native", "rmm"), answers, strict=True)
]


@pytest.mark.parametrize(("feature", "allocator", "expected"), CASES)
def test_a_feature_without_moorage(feature, allocator, expected):
    if allocator == "rmm" or feature == "device_buffer":
        pytest.importorskip("librmm")
    command = [sys.executable, PROGRAM, allocator, feature]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.stdout.split() == [expected], done.stderr
