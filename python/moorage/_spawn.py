"""Calling a function once on each GPU. `work` is the worker's side.

The call and its results travel as pickles in a folder that only the user can read.
"""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from moorage import _core, _placement
from moorage._options import JobOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

Result = TypeVar("Result")

_importing_main = False


class WorkerTraceback(Exception):
    """The cause of an exception that `spawn` raises again: where it happened in the worker."""


def spawn(
    function: Callable[..., Result],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    **options: Unpack[JobOptions],
) -> list[Result]:
    """Call `function(*args, **kwargs)` in one new, placed process per GPU.

    Returns the results by rank, or stops the others and raises the first exception. A worker
    reads its rank from `os.environ["RANK"]`. As with multiprocessing, workers import the main
    script, so it must call this under `if __name__ == "__main__":`. Lambdas, and functions from a
    notebook, need cloudpickle.
    """
    # Imported here to keep `import moorage` quick. multiprocessing registers `__mp_main__`, the
    # module that classes from the main script belong to when they come back.
    import multiprocessing  # noqa: F401
    import tempfile

    if _importing_main:
        raise _core.RequestError(
            "moorage.spawn() was called while a worker was importing the main script; "
            'call it under `if __name__ == "__main__":`'
        )
    if not callable(function):
        raise _core.RequestError(f"{function!r} cannot be called; give spawn a function")
    call = _pickle_call(function, tuple(args), dict(kwargs or {}))
    with tempfile.TemporaryDirectory(prefix="moorage-spawn-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((_preparation(), call)))
        # The package's own folder is added in case the caller found it through sys.path.
        start = "import sys; sys.path.append(sys.argv[1]); import moorage._spawn as s; s.work()"
        command = [sys.executable, "-c", start, str(Path(__file__).parent.parent), name]
        outcome = _placement.supervise(command, options)
        if outcome.status != 0:
            raise _failure(folder / f"{outcome.failed_rank}.error", outcome.cause)
        ranks = sorted(int(path.stem) for path in folder.glob("*.result"))
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in ranks]


def _main_source() -> dict[str, str]:
    """How a worker can import the main module; empty in a notebook or at a prompt."""
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        # multiprocessing does not import a package's __main__, which is seldom guarded.
        return {} if name.endswith("__main__") else {"init_main_from_name": name}
    path = getattr(main, "__file__", None)
    return {"init_main_from_path": os.path.abspath(path)} if path and os.path.isfile(path) else {}


def _preparation() -> dict[str, object]:
    return {"sys_path": sys.path, "sys_argv": sys.argv, **_main_source()}


def _pickle(value: object) -> bytes:
    """By reference where the other side can import what is named, else by value."""
    try:
        data = pickle.dumps(value)
        if b"__main__" not in data or _main_source():
            return data
        reason: Exception = pickle.PicklingError("it is defined in a session with no script")
    except (pickle.PicklingError, AttributeError) as error:
        reason = error
    try:
        import cloudpickle  # type: ignore[import-untyped]
    except ImportError:
        raise reason from None
    return bytes(cloudpickle.dumps(value))


def _pickle_call(function: object, args: object, kwargs: object) -> bytes:
    try:
        return _pickle((function, args, kwargs))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _core.RequestError(
            f"cannot send {function!r} and its arguments to the workers: {error}; "
            "define it at the top of a module or script, or install cloudpickle"
        ) from error


def _failure(path: Path, cause: str) -> BaseException:
    """The worker's own exception if it left one that can be rebuilt here."""
    try:
        trace, data = pickle.loads(path.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        return _core.Error(cause)
    error: BaseException
    try:
        error = pickle.loads(data)
    except Exception:
        error = _core.Error(f"{cause}: {trace.splitlines()[-1]}")
    error.__cause__ = WorkerTraceback(f"{cause}\n{trace}")
    return error


def work() -> None:
    """Make the call in the folder named by the last argument, and leave its outcome there."""
    from multiprocessing.spawn import prepare

    global _importing_main
    folder, rank = Path(sys.argv[-1]), os.environ["RANK"]
    result_file, error_file = folder / f"{rank}.result", folder / f"{rank}.error"
    error_file.unlink(missing_ok=True)  # Left by an attempt before a restart.
    result_file.write_bytes(pickle.dumps(None))  # For a function that exits with status 0.
    try:
        preparation, call = pickle.loads((folder / "call").read_bytes())
        _importing_main = True
        prepare(preparation)
        _importing_main = False
        function, args, kwargs = pickle.loads(call)
        result: Any = function(*args, **kwargs)
        result_file.write_bytes(_pickle(result))
    except Exception as error:
        try:
            data = _pickle(error)
        except Exception:
            data = b""
        error_file.write_bytes(pickle.dumps((traceback.format_exc(), data)))
        traceback.print_exc()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(1)  # A normal exit would wait for threads that wait for the other ranks.
