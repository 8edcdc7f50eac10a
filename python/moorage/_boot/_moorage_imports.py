"""Attaches a library to the pool just after the program has imported it.

It stands alone, so that a process that imports none of the libraries never loads moorage.
"""

from __future__ import annotations

import _thread
import importlib
import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would double the cost of this module.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

#: The module whose import is the moment to attach, by library.
MODULES = {
    "torch": "torch",
    "cupy": "cupy",
    "numba": "numba.cuda",
    "rmm": "rmm",
    "jax": "jax",
    "tensorflow": "tensorflow",
}
#: Libraries that take LOCAL_RANK for a worker's number on its node, by the module to watch for.
_RANK_READERS = {
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "lightning_fabric": "Lightning",
    "accelerate": "accelerate",
}


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, then: Callable[[], None]) -> None:
        self._loader = loader
        self._then = then

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then()


class _Finder:
    def __init__(self, libraries: dict[str, str], attach: Callable[[str], None]) -> None:
        self._libraries = libraries  # By module.
        self._attach = attach
        # Some finders, such as numba-cuda's, ask all the others in turn, and so would ask us again.
        self._searching: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = (_thread.get_ident(), name)
        if name not in self._libraries or search in self._searching:
            return None
        self._searching.add(search)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(spec.loader, lambda: self._attach(self._libraries[name]))
            spec.loader = loader
        return spec


def watch(libraries: Iterable[str], attach: Callable[[str], None]) -> None:
    """Call `attach(library)` for each library: now if it is imported, else when it is."""
    libraries = list(libraries)
    if "cupy" in libraries and os.environ.get("MOORAGE_MEMORY") == "system":
        # Lets CuPy and NumPy share buffers. CuPy reads it only while it is being imported.
        os.environ.setdefault("CUPY_ENABLE_UMP", "1")
    sys.meta_path.insert(0, _Finder({MODULES[library]: library for library in libraries}, attach))
    for library in libraries:
        if MODULES[library] in sys.modules:
            attach(library)


def after_import(module: str, action: Callable[[], None]) -> None:
    """Call `action`: now if the module is imported, else when it is."""
    if module in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder({module: module}, lambda _: action()))


def watch_from_environment() -> None:
    names = os.environ.get("MOORAGE_SHARE", "").split(",")
    if libraries := [name for name in names if name in MODULES]:
        watch(libraries, _load_and_attach)
    if "MOORAGE_RANK_NOTICE" in os.environ:
        sys.meta_path.insert(0, _Finder(_RANK_READERS, _warn_of_ranks))


def _warn_of_ranks(library: str) -> None:
    # Removing it keeps later imports, and this process's children, from repeating it.
    if notice := os.environ.pop("MOORAGE_RANK_NOTICE", None):
        print(f"moorage: warning: {library} {notice}", file=sys.stderr)


def cannot_join(library: str, text: str) -> None:
    """Say so, once for the whole job; under --require-pool, end the process."""
    if os.environ.get("MOORAGE_REQUIRE_POOL") == "1":
        print(f"moorage: --require-pool ends this process, because {text}", file=sys.stderr)
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)  # An exception would be lost in the program's `try: import`.
    try:
        if stem := _stem_of_markers():
            open(f"{stem}{library}.noticed", "x").close()
    except FileExistsError:
        return
    except OSError:
        pass
    print(f"moorage: {text}", file=sys.stderr)


def _stem_of_markers() -> str | None:
    """The start of a path that all of this job's processes, and no others, arrive at."""
    if folder := os.environ.get("MOORAGE_RUN_STATUS"):
        return folder + "/"
    # `wrap` has become the program, so nobody is left to clear up after it but the next job.
    pid = os.environ.get("MOORAGE_WRAP", "").removeprefix("wrap-")
    state = os.environ.get("MOORAGE_STATE_DIR") or f"/tmp/moorage-{os.geteuid()}"
    if not pid.isdigit():
        return None
    os.makedirs(state, 0o700, exist_ok=True)
    if os.lstat(state).st_uid != os.geteuid():
        return None
    os.makedirs(folder := f"{state}/notices", 0o700, exist_ok=True)
    for name in os.listdir(folder):
        if not os.path.exists(f"/proc/{name.partition('.')[0]}"):
            os.unlink(f"{folder}/{name}")
    return f"{folder}/{pid}."


def _load_and_attach(library: str) -> None:
    try:
        _import_moorage()
        sharing = importlib.import_module("moorage._sharing")
    except ImportError as error:
        version = ".".join(map(str, sys.version_info[:2]))
        cannot_join(
            library,
            f"{library} keeps its own memory, because Python {version} at "
            f"{sys.executable} cannot load moorage ({error}). Install moorage for that Python.",
        )
    else:
        sharing.attach_library(library)


def _import_moorage() -> None:
    """Prefer the launcher's own copy, which need not be installed for this interpreter."""
    if "moorage" in sys.modules:
        return
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("moorage", os.path.join(home, "__init__.py"))
    if spec is not None and spec.loader is not None:
        module = sys.modules["moorage"] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except (ImportError, OSError):
            # It was built for another version of Python, which may have a copy of its own.
            for name in [name for name in sys.modules if name.partition(".")[0] == "moorage"]:
                del sys.modules[name]
