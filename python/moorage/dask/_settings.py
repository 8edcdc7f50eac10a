"""dask-cuda's options, checked and turned into a plan and each nanny's keywords."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar, cast

import dask.config
from dask.utils import format_bytes
from distributed.diagnostics import nvml
from distributed.worker_memory import parse_memory_limit

from moorage import _core
from moorage._core import RequestError
from moorage._options import Listing, PathName, Size, as_flags
from moorage._sharing import notice
from moorage.dask import _ucx
from moorage.dask._flags import own_flags
from moorage.dask._plugin import WorkerSetup
from moorage.dask._seat import Seat
from moorage.dask._sizes import size_in_bytes, size_text
from moorage.dask._store import SpillStore
from moorage.dask.utils import DEFAULT_SPILL_SHARE

#: Options of `moorage run` that dask-cuda has no word for, taken as they are.
OWN_OPTIONS = tuple(flag.replace("-", "_") for flag, _, _ in own_flags())
#: The keyword to show where the planner names one of its flags.
_KEYWORDS = {
    **{"--" + name.replace("_", "-"): name for name in OWN_OPTIONS},
    "--devices": "CUDA_VISIBLE_DEVICES",
    "--pool-size": "rmm_pool_size",
    "--pool-limit": "rmm_maximum_pool_size",
}
_Start = TypeVar("_Start", bound=Callable[..., None])


@dataclass
class Settings:
    """The keywords that LocalCUDACluster and CUDAWorker have in common."""

    device_memory_limit: Size | None
    enable_cudf_spill: bool
    cudf_spill_stats: int
    enable_tcp_over_ucx: bool | None
    enable_infiniband: bool | None
    enable_nvlink: bool | None
    enable_rdmacm: bool | None
    rmm_pool_size: Size | None
    rmm_maximum_pool_size: Size | None
    rmm_managed_memory: bool
    rmm_async: bool
    rmm_allocator_external_lib_list: str | Iterable[str] | None
    rmm_release_threshold: Size | None
    rmm_log_directory: PathName | None
    pre_import: str | Iterable[str] | None
    local_directory: PathName | None
    log_spilling: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Settings:
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    def __post_init__(self) -> None:
        if self.rmm_async and self.rmm_managed_memory:
            raise RequestError("rmm_managed_memory does not go with rmm_async; leave one out")
        if self.rmm_release_threshold is not None and not self.rmm_async:
            raise RequestError("rmm_release_threshold needs rmm_async; add it or leave both out")
        for name in ("enable_cudf_spill", "cudf_spill_stats"):
            if getattr(self, name):
                require("cudf", name)
        if self.local_directory:
            _writable_folder(self.local_directory, "local_directory")
        method = dask.config.get("distributed.worker.multiprocessing-method")
        if method != "spawn":
            raise RequestError(
                f"distributed.worker.multiprocessing-method is {method!r}, but a forked worker "
                "cannot be placed before it starts; set it to 'spawn'"
            )
        if self.rmm_allocator_external_lib_list is not None:
            self.rmm_allocator_external_lib_list = _names(
                self.rmm_allocator_external_lib_list, _LIBRARIES_KEYWORD
            )
        # Keeps the guard from comparing these workers with another cluster's.
        self._job = f"dask-{uuid.uuid4().hex}"
        self._config: dict[str, Any] = {}
        self._plan: _core.Plan | None = None

    def release(self) -> None:
        """Let other jobs that ask for free GPUs have those that `seats` claimed."""
        if self._plan is not None:
            self._plan.release()

    def seats(self, devices: Listing | None, keywords: dict[str, Any]) -> list[Seat]:
        """Plan a worker on each device. Takes moorage's own options out of `keywords`."""
        for name, keyword in [("pool_size", "--pool-size"), ("pool_limit", "--pool-limit")]:
            if name in keywords:
                raise RequestError(f"{name} is called {_KEYWORDS[keyword]} here; use that")
        # A nanny has a `config` too, which is a mapping where ours is a file.
        ours = [n for n in OWN_OPTIONS if not isinstance(keywords.get(n), Mapping)]
        options = {name: keywords.pop(name, None) for name in ours}
        if options["visible"] == "all":
            raise RequestError("visible='all' would put every worker on GPU 0; use rotated or own")
        if self.rmm_managed_memory:
            _set_once(options, "memory", "managed", "rmm_managed_memory")
        if self.rmm_allocator_external_lib_list is not None:
            libraries = _shared_with_rmm(list(self.rmm_allocator_external_lib_list))
            _set_once(options, "share", libraries, _LIBRARIES_KEYWORD)
        if devices is not None:
            _set_once(options, "devices", devices, "CUDA_VISIBLE_DEVICES")
        # Managed pages belong to nobody until they are touched, so none are taken ahead, and the
        # size may be more than the GPU has.
        managed = options["memory"] == "managed"
        size = size_text(self.rmm_pool_size, "rmm_pool_size")
        options |= {
            "visible": options["visible"] or "rotated",
            "pool_size": None if managed else size,
            "pool_limit": size_text(self.rmm_maximum_pool_size, "rmm_maximum_pool_size"),
        }
        try:
            plan = self._plan = _core.plan(as_flags(options), None, claim=True)
        except RequestError as error:
            message = re.sub(r"--[a-z-]+", lambda m: _KEYWORDS.get(m[0], m[0]), str(error))
            raise RequestError(message) from None
        for text in plan.notices():
            notice(text)
        seats = [Seat(plan, worker) for worker in json.loads(plan.json())["workers"]]
        if managed:
            self._check_managed_size(seats[0])
        _watch_gpus_if_possible()
        return seats

    def _check_managed_size(self, seat: Seat) -> None:
        size, pool = _bytes(self.rmm_pool_size, "rmm_pool_size", seat) or 0, seat.worker["pool"]
        most = _bytes(self.rmm_maximum_pool_size, "rmm_maximum_pool_size", seat)
        if most and size > most:
            raise RequestError(
                f"rmm_pool_size: {self.rmm_pool_size!r} is more than rmm_maximum_pool_size "
                f"{self.rmm_maximum_pool_size!r}; lower one or raise the other"
            )
        if seat.memory_bytes and pool["host_limit_bytes"] is not None:
            reach = seat.memory_bytes + pool["host_limit_bytes"]
            if size > reach:
                notice(
                    f"rmm_pool_size is {self.rmm_pool_size!r}, but a worker's GPU and its part of "
                    f"the host hold {format_bytes(reach)}; raise host_limit if it needs more"
                )

    def nanny_keywords(
        self, seat: Seat, memory_limit: int | None, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`given`, the user's own keywords for a nanny, with ours for the worker in `seat`."""
        variables = dict(given.get("env") or {})
        for name in variables:
            if name.endswith("_VISIBLE_DEVICES"):
                raise RequestError(f"env sets {name}, which each worker gets from us; leave it out")
        variables |= {"RAPIDS_NO_INITIALIZE": "True", "MOORAGE_JOB": self._job}
        if self.rmm_log_directory is not None:
            variables["MOORAGE_ALLOCATION_LOG"] = _writable_folder(
                self.rmm_log_directory, "rmm_log_directory"
            )
        setup = WorkerSetup(
            has_cuda=seat.has_cuda,
            gpus=len(seat.worker["devices"]),
            reserves=bool(seat.worker["pool"]["size_bytes"]),
            release_threshold=_bytes(self.rmm_release_threshold, "rmm_release_threshold", seat),
            modules=_names(self.pre_import or [], "pre_import"),
            cudf_options=self.cudf_options(),
        )
        return {
            **given,
            "seat": seat,
            "env": variables,
            "memory_limit": memory_limit,
            "data": self._store(seat, memory_limit, given.get("data")),
            "plugins": (setup, *given.get("plugins", ())),
            "config": {**self._config, **(given.get("config") or {})},
        }

    def cudf_options(self) -> dict[str, object]:
        if not self.enable_cudf_spill and not self.cudf_spill_stats:
            return {}
        return {"spill": self.enable_cudf_spill, "spill_stats": self.cudf_spill_stats}

    def protocol(self, given: str | None) -> str | None:
        """The protocol to use. If that is UCX, sets it up here and for the workers."""
        switches = {name: getattr(self, name) for name in _ucx.SWITCHES}
        wanted = [name for name, is_on in switches.items() if is_on]
        if not (given or "").startswith("ucx"):
            if not wanted:
                return given
            if given:
                raise RequestError(f"{wanted[0]} needs protocol 'ucx', not {given!r}; change one")
        require("distributed_ucxx", wanted[0] if wanted else f"protocol {given!r}")
        self._config = _ucx.configure(**switches)
        return given or "ucx"

    def _store(self, seat: Seat, memory_limit: int | None, given: object) -> object:
        if given is not None:
            if self.device_memory_limit not in ("default", None, 0) or self.log_spilling:
                raise RequestError(
                    "data replaces the store that device_memory_limit and log_spilling are for; "
                    "leave out one or the others"
                )
            return given
        return SpillStore, {
            "device_limit": self._device_limit(seat),
            "host_limit": memory_limit,
            "cudf_spills": self.enable_cudf_spill,
            "logs": self.log_spilling,
        }

    def _device_limit(self, seat: Seat) -> int | None:
        limit, device = self.device_memory_limit, seat.worker["device"]
        whole = seat.memory_bytes if seat.has_cuda else None
        pool = seat.worker["pool"]
        room = whole and min(whole - (pool["headroom_bytes"] or 0), pool["limit_bytes"] or whole)
        if room and "gpu_size_bytes" in pool:
            room = min(room, pool["gpu_size_bytes"])
        if limit in ("default", "auto"):
            return room and (room if limit == "auto" else int(room * DEFAULT_SPILL_SHARE))
        if whole is None and size_text(limit, "device_memory_limit"):
            fault = "has no memory of its own" if seat.has_cuda else "has no CUDA"
            raise RequestError(
                f"device_memory_limit is {limit!r}, but GPU {device['label']} {fault}; leave it out"
            )
        size = _bytes(limit, "device_memory_limit", seat)
        if size and room and size > room and pool["memory"] in ("device", "plain"):
            notice(
                f"device_memory_limit is {limit!r}, more than the {format_bytes(room)} that the "
                f"pool may take of GPU {device['label']}, so results will not spill; lower it"
            )
        return size


def releases_on_error(start: _Start) -> _Start:
    """For an `__init__` that sets `_settings`. A notebook keeps a failed call's objects alive."""

    @functools.wraps(start)
    def guarded(self: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            start(self, *arguments, **keywords)
        except BaseException:
            if "_settings" in vars(self):
                self._settings.release()
            raise

    return cast(_Start, guarded)


def host_limit(memory_limit: Size | None, workers: int) -> int | None:
    """Each worker's `memory_limit` in bytes, by Dask's own rules."""
    try:
        limit = parse_memory_limit(memory_limit, 1, workers, logger=logging.getLogger(__name__))
    except (ValueError, TypeError, OverflowError):
        limit = -1
    if limit is not None and limit < 0:
        raise RequestError(
            f"memory_limit: {memory_limit!r} is not a size; write 'auto', bytes such as '24GiB', "
            "a share of RAM such as 0.25, or 0 for no limit"
        )
    return limit


def at_least_one(value: object, keyword: str) -> int:
    if not hasattr(value, "__index__") or value.__index__() < 1:
        raise RequestError(f"{keyword} is {value!r}; give a whole number from 1")
    return int(value.__index__())


_LIBRARIES_KEYWORD = "rmm_allocator_external_lib_list"


def _shared_with_rmm(libraries: list[str]) -> list[str]:
    known = ("torch", "cupy", "numba", "jax")
    for library in libraries:
        if library not in known:
            raise RequestError(
                f"{_LIBRARIES_KEYWORD}: {library!r} is not known; choose from {', '.join(known)}"
            )
        require(library, _LIBRARIES_KEYWORD)
    return ["rmm", *dict.fromkeys(libraries)]


def _set_once(options: dict[str, Any], name: str, value: object, keyword: str) -> None:
    if options[name] not in (None, value):
        raise RequestError(f"{keyword} does not go with {name}={options[name]!r}; leave one out")
    options[name] = value


def require(module: str, keyword: str) -> None:
    if importlib.util.find_spec(module) is None:
        package = module.replace("_", "-")
        raise RequestError(f"{keyword} needs {package}, which is missing; install it or do without")


def _names(value: object, keyword: str) -> list[str]:
    items = value.split(",") if isinstance(value, str) else value
    names = list(items) if isinstance(items, Iterable) else [None]
    if not all(isinstance(name, str) for name in names):
        raise RequestError(f"{keyword} is {value!r}; give a list of names, or one with commas")
    return [name.strip() for name in map(str, names) if name.strip()]


def _writable_folder(folder: PathName, keyword: str) -> str:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise RequestError(
            f"{keyword}: cannot write in {os.fspath(folder)!r} ({error.strerror}); "
            "choose another folder"
        ) from None
    return os.path.abspath(folder)


def _bytes(value: Size | None, keyword: str, seat: Seat) -> int | None:
    return size_in_bytes(value, keyword, seat.memory_bytes, seat.worker["device"]["label"])


def _watch_gpus_if_possible() -> None:
    """Dask's GPU plots stop a whole cluster if NVML refuses them, as for a GPU in MIG mode."""
    try:
        if nvml.device_get_count():
            nvml.one_time()
            nvml.real_time()
    except Exception as error:
        notice(f"Dask's GPU plots are off, because NVML answers them with: {error}")
        dask.config.set({"distributed.diagnostics.nvml": False})
        nvml.NVML_STATE = nvml.NVMLState.DISABLED_CONFIG  # Dask reads its setting only once.
