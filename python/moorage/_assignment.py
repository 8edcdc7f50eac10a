"""Placing a worker that Spark or Ray has already started, once the engine says which GPU is its."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from moorage import _core
from moorage._options import as_flags
from moorage._placement import attach

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SIZES = {
    name: f"MOORAGE_{name.upper()}"
    for name in ("pool_size", "pool_limit", "gpu_size", "host_limit")
}


def as_text(options: Mapping[str, object]) -> dict[str, str]:
    """Worker options, with the user's defaults, as words that survive any channel.

    Raises `RequestError` for a bad one.
    """
    flags = _core.worker_values(as_flags(options))
    return {os.fsdecode(name).replace("-", "_"): os.fsdecode(word) for name, word in flags.items()}


def with_guard(environment: Mapping[str, str], guard: str | None) -> dict[str, str]:
    """`environment` for a process that should start with the guard, unless that is "off"."""
    before = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
    switches = {b"MOORAGE_SHARE": b"none", b"MOORAGE_GUARD": os.fsencode(guard or "warn")}
    after = _core.with_installation(before | switches)
    loader = {name: value for name, value in after.items() if name.startswith(b"LD_")}
    return {os.fsdecode(name): os.fsdecode(value) for name, value in (before | loader).items()}


def part_of_sizes(options: Mapping[str, Any], fraction: float) -> float:
    """What a task with `fraction` of a GPU gets of the sizes in `options`.

    A fraction only schedules: with no size to divide, it changes nothing about the worker.
    """
    return min(1.0, fraction) if _SIZES.keys() & options.keys() else 1.0


def take(devices: Sequence[str], options: Mapping[str, Any], part: float = 1.0) -> dict[str, Any]:
    """Attach to all of `devices`, with `part` of each size that is given, and return the first."""
    if any(device.startswith("MIG-") for device in devices):
        devices = devices[:1]  # CUDA lets a process use only one slice.
    # The engine has counted the task's GPUs, whatever the options say.
    options = {**options, "gpus_per_worker": len(devices)}
    threads = {name: os.environ.get(name) for name in _THREADS}
    device = attach(devices, **options)
    restore(threads)  # The engine counts the task's CPUs, and sets these itself.
    for option, variable in _SIZES.items():
        if option in options and variable in os.environ:
            os.environ[variable] = str(int(int(os.environ[variable]) * part))
    # The engine decides who shares a GPU, and keeps idle workers, so the guard compares no two.
    os.environ["MOORAGE_JOB"] = f"worker-{uuid.uuid4().hex}"
    return device


def restore(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
