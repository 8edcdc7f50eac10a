"""Which libraries are on the pool in this process."""

import importlib
import sys

from moorage._boot import _moorage_imports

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
        notice(f"{name} keeps its own memory: {error}")


def notice(text: str) -> None:
    print(f"moorage: {text}", file=sys.stderr)
