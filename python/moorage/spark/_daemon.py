"""Spark's Python daemon, with the guard loaded and each worker bound before its task's code.

CUDA cannot move to another GPU, but Spark reuses a worker for any task. A worker whose next task
is for another GPU therefore executes itself afresh, with the same process id and socket, and
carries over what Spark will not send again: the start of that task, and the broadcast variables.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
import socket
import sys
from typing import Any, NoReturn

import moorage
from moorage import _assignment
from moorage.spark._orders import WORKER_MODULE, Orders
from moorage.spark._task import current_task, this_worker

_SELF = [sys.executable, "-m", "moorage.spark._daemon"]
# The later stages of this module, each followed by Spark's own argument.
_GUARDED, _RESUME = "--guarded", "--resume"


class _Recorder(io.RawIOBase):
    """Reads `unread` and then `source`, and keeps a copy until told to stop."""

    def __init__(self, unread: bytes, source: Any) -> None:
        self.copy: bytearray | None = bytearray()
        self._unread = io.BytesIO(unread)
        self._source = source

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._source.fileno())

    def readinto(self, buffer: Any) -> int:
        # read1 leaves nothing behind in the source's own buffer, where an exec would lose it.
        data = self._unread.read(len(buffer)) or self._source.read1(len(buffer))
        if self.copy is not None:
            self.copy += data
        buffer[: len(data)] = data
        return len(data)


class _Binder:
    """Stands around pyspark.worker's `main`, and before the first step that follows its reading
    of the task's context."""

    def __init__(self, argument: str, unread: bytes = b"") -> None:
        self._argument = argument
        self._unread = unread
        self._environment = dict(os.environ)
        self._cpus = os.sched_getaffinity(0)
        self._recorder: _Recorder | None = None
        self._has_run_tasks = False
        this_worker.orders = Orders.parse(argument)

        worker: Any = importlib.import_module(WORKER_MODULE)
        self._main, worker.main = worker.main, self._run_task
        self._set_up_files, worker.setup_spark_files = worker.setup_spark_files, self._bind

    def _run_task(self, infile: Any, outfile: Any) -> None:
        self._recorder = _Recorder(self._unread, infile)
        self._unread = b""
        size = int(os.environ.get("SPARK_BUFFER_SIZE", 65536))
        try:
            self._main(io.BufferedReader(self._recorder, size), outfile)
        finally:
            self._recorder = None
        self._has_run_tasks = True
        if this_worker.assignment is not None and moorage.stats()["held_bytes"]:
            outfile.flush()
            moorage.trim()  # The GPU's next task may go to another worker while this one idles.

    def _bind(self, *arguments: Any) -> Any:
        assert self._recorder is not None
        wanted = this_worker.assignment_of(current_task(), this_worker.orders.on_one_machine)
        if wanted is not None and wanted != this_worker.assignment:
            if self._has_run_tasks:
                self._start_afresh(self._recorder)
            this_worker.take(wanted)
        self._recorder.copy = None
        self._set_up_files(*arguments)
        _restore_broadcasts()

    def _start_afresh(self, recorder: _Recorder) -> NoReturn:
        broadcasts = {number: _save(one) for number, one in _broadcasts().items()}
        state = os.memfd_create("moorage-spark", 0)
        with open(state, "wb", closefd=False) as file:
            pickle.dump((recorder.fileno(), bytes(recorder.copy or b""), broadcasts), file)
            file.seek(0)
        os.set_inheritable(recorder.fileno(), True)
        os.sched_setaffinity(0, self._cpus)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os.execve(_SELF[0], [*_SELF, _RESUME, str(state), self._argument], self._environment)


#: From before an exec: by number, a broadcast's file, or if it came encrypted its pickled value.
_carried: dict[int, str | bytes] = {}


def _broadcasts() -> dict[int, Any]:
    registry: dict[int, Any] = importlib.import_module("pyspark.core.broadcast")._broadcastRegistry
    return registry


def _save(broadcast: Any) -> str | bytes:
    path: str | None = getattr(broadcast, "_path", None)
    return path or pickle.dumps(broadcast.value)


def _restore_broadcasts() -> None:
    """Only once the worker is bound, since unpickling a value may run the user's code."""
    kind = importlib.import_module("pyspark.core.broadcast").Broadcast
    while _carried:
        number, saved = _carried.popitem()
        source = {"path": saved} if isinstance(saved, str) else {"sock_file": io.BytesIO(saved)}
        _broadcasts()[number] = kind(**source)


def _resume(state: int, argument: str) -> None:
    with open(state, "rb") as file:
        descriptor, unread, broadcasts = pickle.load(file)
    _carried.update(broadcasts)
    _Binder(argument, unread)
    daemon = importlib.import_module("pyspark.daemon")
    with socket.socket(fileno=descriptor) as connection:
        connection.set_inheritable(False)
        while daemon.worker(connection, True) == 0:
            pass
        # Closing with bytes unread would reset the connection, and lose a failed task's traceback.
        with contextlib.suppress(OSError):
            while connection.recv(65536):
                pass
    os._exit(0)


def main(words: list[str]) -> None:
    stage = words[0] if words[:1] in ([_GUARDED], [_RESUME]) else None
    argument = words[-1] if len(words) > bool(stage) else WORKER_MODULE
    if stage is None:
        guarded = _assignment.with_guard(os.environ, Orders.parse(argument).options.get("guard"))
        if guarded != dict(os.environ):
            os.execve(_SELF[0], [*_SELF, _GUARDED, argument], guarded)

    # Spark also starts daemons for modules that plan queries, and have no task to bind.
    module = argument.partition("|")[0]
    sys.argv[1:] = [module]
    if stage == _RESUME:
        _resume(int(words[1]), argument)
    elif module == WORKER_MODULE:
        _Binder(argument)
    importlib.import_module("pyspark.daemon").manager()


if __name__ == "__main__":
    main(sys.argv[1:])
