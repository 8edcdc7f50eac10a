"""Which libraries are on the pool in this process."""

import functools
import importlib
import os
import sys
from pathlib import Path

from moorage._boot import _moorage_imports
from moorage._boot._moorage_imports import cannot_join as cannot_join

_watched: set[str] = set()
_attached: set[str] = set()


def install(names: list[str]) -> None:
    """Put these libraries on the pool: those already imported now, the others on import."""
    new = [name for name in names if name in _moorage_imports.MODULES and name not in _watched]
    if new:
        _watched.update(new)
        _moorage_imports.watch(new, attach_library)


def attach_library(name: str) -> None:
    """Run the library's adapter, once. A fault there must not fail the user's import."""
    if name in _attached:
        return
    _attached.add(name)
    try:
        importlib.import_module(f"moorage.adapters.{name}").attach()
    except Exception as error:
        stays_outside(name, str(error))


def is_served(library: str) -> bool:
    """Whether the guard is here to take that library's driver calls to the pool."""
    shared = os.environ.get("MOORAGE_SHARE", "").split(",")
    is_listed = library in shared or "native" in shared
    return is_listed and b"/libmoorage_guard.so" in Path("/proc/self/maps").read_bytes()


def serves_cuda_malloc(library: str) -> bool:
    """In plain mode the guard leaves that call to the driver."""
    return is_served(library) and os.environ.get("MOORAGE_MEMORY") != "plain"


def exceeds_the_gpu() -> bool:
    """Whether the memory mode is one that holds more than the GPU does."""
    return os.environ.get("MOORAGE_MEMORY", "device") not in ("device", "plain")


@functools.cache
def stays_outside(library: str, reason: str) -> None:
    cannot_join(library, f"{library} keeps its own memory: {reason}")


def notice(text: str) -> None:
    print(f"moorage: {text}", file=sys.stderr)
