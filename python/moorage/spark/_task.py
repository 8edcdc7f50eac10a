"""Which GPU a task has, and putting its Python worker there."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from moorage import _assignment, _core
from moorage._options import WorkerOptions
from moorage._placement import devices
from moorage.spark._orders import Orders

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Assignment:
    devices: tuple[str, ...]
    options: dict[str, str]


class Worker:
    """This process, as one of Spark's Python workers."""

    def __init__(self) -> None:
        self.orders = Orders()
        self.assignment: Assignment | None = None
        self.device: dict[str, Any] = {}
        self._machine: list[str] = []

    def assignment_of(self, task: Any, always: bool) -> Assignment | None:
        """A task that Spark gave no GPU takes one by its partition, if `always`."""
        if gpus := task.resources().get("gpu"):
            addresses = tuple(gpus.addresses)
        elif always:
            # Kept from the first task, because a placed worker sees only its own device.
            self._machine = self._machine or [device["uuid"] for device in devices()]
            if not self._machine:
                raise _core.RequestError(
                    "this executor sees no GPU; check CUDA_VISIBLE_DEVICES and `moorage devices`"
                )
            addresses = (self._machine[task.partitionId() % len(self._machine)],)
        else:
            return None
        return Assignment(addresses, self.orders.options_for(task.getLocalProperty))

    def take(self, assignment: Assignment) -> None:
        if assignment != self.assignment:
            self.device = _assignment.take(assignment.devices, assignment.options)
            self.assignment = assignment


this_worker = Worker()


def current_task() -> Any:
    return importlib.import_module("pyspark").TaskContext.get()


def bind(**options: Unpack[WorkerOptions]) -> dict[str, Any]:
    """From inside a task: put this worker on the task's GPU, and return that device.

    With `settings()` that is already done. Without them, call this before anything uses CUDA, and
    turn spark.python.worker.reuse off if an executor has several GPUs: it raises `moorage.Error`
    if CUDA has started with another device.
    """
    task = current_task()
    if task is None:
        raise _core.RequestError("moorage.spark.bind() was called outside a task; call it in one")
    found = this_worker.assignment_of(task, always=True)
    assert found is not None
    this_worker.take(Assignment(found.devices, found.options | _assignment.as_text(options)))
    return this_worker.device
