"""What XLA's default allocator would do with a client's options and with `XLA_FLAGS`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: Without a setting: up to JAX 0.12.0, and after it.
_FIXED_DEFAULT, _GROWING_DEFAULT = "0.75", "0.75+"
_FLAG = re.compile(r"""(?<!\S)--(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""")
_NUMBER = r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
_POLICY = re.compile(rf"{_NUMBER}(?:(\+)\s*|-{_NUMBER})?")


@dataclass(frozen=True)
class Share:
    most: float  #: The fraction of the GPU past which allocations fail.
    grows: bool  #: Whether it starts with less.
    is_default: bool


def flags() -> dict[str, str]:
    """By name. `XLA_FLAGS` holds the flags, or else names a file that does."""
    text = os.environ.get("XLA_FLAGS", "")
    if not text.lstrip().startswith("--") and os.path.isfile(text):
        text = Path(text).read_text(errors="replace")
    return {
        flag[1]: "true" if flag[2] is None else flag[2].strip("\"'")
        for flag in _FLAG.finditer(text)
    }


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "true")


def need_of_own_allocator(options: Mapping[str, Any], flags: Mapping[str, str]) -> str | None:
    """The setting that the stream-ordered allocator would not honour, in words."""
    allocator = options.get("allocator", "default")
    if allocator not in ("default", "cuda_async"):
        return f"the program chose its {allocator!r} allocator"
    if _is_on(os.environ.get("TF_FORCE_UNIFIED_MEMORY", "")):
        return "TF_FORCE_UNIFIED_MEMORY is set"
    if allocator == "cuda_async":
        return None
    # With these, NCCL registers parts of the default allocator's arena.
    for name in (
        "xla_gpu_enable_nccl_user_buffers",
        "xla_gpu_enable_nccl_user_buffers_in_default_space",
    ):
        if _is_on(flags.get(name, "")):
            return f"XLA_FLAGS has --{name}"
    if flags.get(name := "xla_gpu_command_buffer_update_mode", "ALWAYS_UPDATE") != "ALWAYS_UPDATE":
        return f"XLA_FLAGS has --{name}"
    return None


def share_of_gpu(options: Mapping[str, Any], flags: Mapping[str, str]) -> Share:
    """Raises `ValueError` for a policy that is none of `START`, `START+` and `START-CAP`."""
    flagged = flags.get("xla_gpu_memory_fraction_policy")
    given = options.get("memory_fraction_policy", options.get("memory_fraction"))
    policy = _POLICY.fullmatch(text := str(flagged or (_FIXED_DEFAULT if given is None else given)))
    if policy is None:
        raise ValueError(text)
    start = float(policy[1])
    cap = 1.0 if policy[2] else float(policy[3] or start)
    if start <= 0 or cap < start or cap > max(start, 1):
        raise ValueError(text)
    # Only a preallocated arena that is shared with collective memory can grow.
    grows = (
        cap > start
        and bool(options.get("preallocate", True))
        and _is_on(flags.get("xla_gpu_enable_allocator_spatial_partitioning", "true"))
    )
    is_default = not flagged and given in (None, _GROWING_DEFAULT)
    return Share(most=cap if grows else start, grows=grows, is_default=is_default)
