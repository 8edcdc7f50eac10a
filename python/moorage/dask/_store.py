"""A worker's results, which spill from the device to the host and from there to disk."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, MutableMapping
from itertools import chain
from typing import Any, NamedTuple

import dask.config
from dask.typing import Key
from dask.utils import format_bytes, parse_bytes
from distributed.spill import SpillBuffer, SpilledSize

import moorage
from moorage._sharing import notice
from moorage.dask import _transport
from moorage.dask._spilling import Spilled, device_bytes, spill

logger = logging.getLogger("distributed.worker.memory")
_transport.register()


class _Resident(NamedTuple):
    value: object
    device_bytes: int


class SpillStore(MutableMapping[Key, object]):
    """While the pool has more than `device_limit` bytes in use, the least recently used results
    leave the device. Dask's own buffer holds them, and all other results, under `host_limit`.

    Only the worker's event loop uses it. A result is in exactly one place, and leaves that only
    once it is in the next.
    """

    def __init__(
        self,
        worker_local_directory: str,
        device_limit: int | None,
        host_limit: int | None,
        cudf_spills: bool = False,
        logs: bool = False,
    ) -> None:
        self.device_limit = device_limit
        #: The keys that running tasks hold. Spilling those would free nothing.
        self.in_use: Callable[[], Container[Key]] = tuple
        self._cudf_spills = cudf_spills
        self._logs = logs
        self._device: OrderedDict[Key, _Resident] = OrderedDict()  # Least recently used first.
        self._device_bytes = 0
        self._staying: dict[Key, object] = {}  # On the device, and not ours to move.
        self._spilled: set[Key] = set()  # In the host buffer, and to go back to the device.

        share = dask.config.get("distributed.worker.memory.target")
        most_on_disk = dask.config.get("distributed.worker.memory.max-spill")
        self._host = SpillBuffer(
            os.path.join(worker_local_directory, "storage"),
            target=int(host_limit * share) if host_limit and share else sys.maxsize,
            max_spill=parse_bytes(most_on_disk) if most_on_disk else False,
        )
        if logs:
            self._host.fast_to_slow_callbacks.append(_log_to_disk)

    def __setitem__(self, key: Key, value: object) -> None:
        if key in self:
            del self[key]
        size = device_bytes(value, self._cudf_spills)
        if size is None:
            self._staying[key] = value
        elif size:
            self._admit(key, value, size)
        else:
            self._host[key] = value
        self._make_room()

    def __getitem__(self, key: Key) -> object:
        if key in self._device:
            self._device.move_to_end(key)
            return self._device[key].value
        if key in self._staying:
            return self._staying[key]
        # Straight from disk, or a result bound for the device would push others off the host.
        on_disk = key in self._spilled and key in self._host.slow
        stored = self._host.slow[key] if on_disk else self._host[key]
        if key not in self._spilled:
            return stored
        assert isinstance(stored, Spilled)
        self._make_room(stored.device_bytes)
        began = time.perf_counter()
        try:
            value = stored.restore()
        except (TypeError, AttributeError, pickle.UnpicklingError) as error:
            raise moorage.Error(
                f"{key!r} was spilled, but holds an object that cannot be unpickled ({error!r}); "
                "make that object's class picklable, or set device_memory_limit=0"
            ) from error
        del self[key]
        self._admit(key, value, stored.device_bytes)
        self._log(key, stored.device_bytes, "disk" if on_disk else "host", "device", began)
        return value

    def __delitem__(self, key: Key) -> None:
        if key in self._device:
            self._device_bytes -= self._device.pop(key).device_bytes
        elif key in self._staying:
            del self._staying[key]
        else:
            del self._host[key]
            self._spilled.discard(key)

    def __contains__(self, key: object) -> bool:
        return key in self._device or key in self._staying or key in self._host

    def __iter__(self) -> Iterator[Key]:
        return iter(list(chain(self._device, self._staying, self._host)))

    def __len__(self) -> int:
        return len(self._device) + len(self._staying) + len(self._host)

    # The keys in each place, under dask-cuda's names.

    @property
    def device(self) -> set[Key]:
        return {*self._device, *self._staying}

    @property
    def host(self) -> set[Key]:
        return set(self._host.fast)

    @property
    def disk(self) -> set[Key]:
        return set(self._host.slow)

    # With these, Dask also spills to disk by the size of the process, and reports what is there.

    @property
    def fast(self) -> Any:
        return self._host.fast

    @property
    def spilled_total(self) -> SpilledSize:
        return self._host.spilled_total

    def evict(self) -> int:
        return self._host.evict()

    def _admit(self, key: Key, value: object, size: int) -> None:
        self._device[key] = _Resident(value, size)
        self._device_bytes += size

    def _is_over(self, coming: int) -> bool:
        if self.device_limit is None or not self._device:
            return False
        # Our own sum stands in for libraries that are not on the pool.
        return max(moorage.stats()["live_bytes"], self._device_bytes) + coming > self.device_limit

    def _make_room(self, coming: int = 0) -> None:
        if not self._is_over(coming):
            return
        busy = self.in_use()
        while self._is_over(coming):
            key = next((key for key in self._device if key not in busy), None)
            if key is None:
                return
            self._spill(key)

    def _spill(self, key: Key) -> None:
        value, size = self._device[key]
        began = time.perf_counter()
        try:
            self._host[key] = spill(value, size)
        except Exception as error:
            logger.warning("%r stays on the GPU, because it cannot be spilled: %r", key, error)
            self._staying[key] = value
        else:
            self._spilled.add(key)
            self._log(key, size, "device", "host", began)
        del self._device[key]
        self._device_bytes -= size

    def _log(self, key: Key, size: int, source: str, target: str, began: float) -> None:
        if self._logs:
            seconds = time.perf_counter() - began
            notice(f"{key!r}: {format_bytes(size)} from {source} to {target} in {seconds:.3f} s")


def _log_to_disk(key: Key, value: object) -> None:
    notice(f"{key!r}: from host to disk")
