"""A nanny whose worker is placed before its interpreter starts, at every start.

Dask applies a nanny's `env` only after the child has imported the user's script, and
multiprocessing cannot give one child an environment of its own. So the last step, the exec, is
ours; the rest of the worker's life is Dask's.
"""

from __future__ import annotations

import io
import os
import subprocess
import sys
import weakref
from multiprocessing import context, popen_spawn_posix, reduction, resource_tracker, spawn, util
from typing import Any

from distributed import Nanny
from distributed.nanny import WorkerProcess

from moorage._placement import starting
from moorage.dask._seat import Seat


class PlacedNanny(Nanny):
    def __init__(self, *arguments: Any, seat: Seat, **options: Any) -> None:
        self._seat = seat
        super().__init__(*arguments, **options)

    @property
    def process(self) -> WorkerProcess | None:
        return self._placed_process

    @process.setter
    def process(self, process: WorkerProcess | None) -> None:
        # Nanny makes and starts its WorkerProcess in one step; this is the only place between.
        self._placed_process = process and _PlacedWorkerProcess(process, self._seat)


class _PlacedWorkerProcess(WorkerProcess):
    _init_msg_interval = 0.01  # Seconds between looks at whether the worker is up.

    def __init__(self, plain: WorkerProcess, seat: Seat) -> None:
        self._seat = seat
        self._current: Any = None
        vars(self).update(vars(plain))

    @property
    def process(self) -> Any:
        return self._current

    @process.setter
    def process(self, process: Any) -> None:
        self._current = process
        if process is None:
            return
        child, seat, variables = weakref.ref(process._process), self._seat, self.env

        def launch(_: object) -> _PlacedPopen:
            target: Any = child()
            del target._Popen  # The object is about to be pickled for the child.
            return _PlacedPopen(target, seat, variables)

        process._process._Popen = launch


class _PlacedPopen(popen_spawn_posix.Popen):
    """multiprocessing's "spawn", with the seat's environment, CPUs and memory policy."""

    _fds: list[int]

    def __init__(self, process: Any, seat: Seat, variables: dict[str, str]) -> None:
        self._seat = seat
        self._variables = variables
        super().__init__(process)

    def _launch(self, process: Any) -> None:
        orders = self._orders_for(process)
        tracker = resource_tracker.getfd()
        assert tracker is not None
        # Each side learns of the other's end when the pipe that it reads from closes.
        self.sentinel, child_alive = os.pipe()
        child_reads, parent_writes = os.pipe()
        self.finalizer = util.Finalize(self, _close, (self.sentinel, parent_writes))
        try:
            command = self._command(tracker, child_reads)
            with starting(self._seat.placement(self._variables)) as environment:
                child = subprocess.Popen(
                    command,
                    env=self._seat.without_ranks(environment),
                    pass_fds={*self._fds, tracker, child_alive, child_reads},
                )
        finally:
            _close(child_alive, child_reads)
        self.pid = child.pid
        child.returncode = 0  # Or subprocess would reap the child, and take its status from us.
        with open(parent_writes, "wb", closefd=False) as pipe:
            pipe.write(orders)

    def _orders_for(self, process: Any) -> bytes:
        orders = io.BytesIO()
        preparation = spawn.get_preparation_data(process.name)
        context.set_spawning_popen(self)  # Collects the descriptors of pipes and queues in _fds.
        try:
            reduction.dump(preparation, orders)
            reduction.dump(process, orders)
        finally:
            context.set_spawning_popen(None)
        return orders.getvalue()

    def _command(self, tracker: int, pipe: int) -> list[str]:
        command = spawn.get_command_line(tracker_fd=tracker, pipe_handle=pipe)
        if self._seat.has_cuda and "-c" in command:
            folders = [folder for folder in sys.path if isinstance(folder, str)]
            program = command.index("-c") + 1
            command[program] = (
                f"import sys; sys.path[:] = {folders!a}; import moorage.dask._head_start as h; "
                f"h.open_context_while_importing(); {command[program]}"
            )
        return command


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
