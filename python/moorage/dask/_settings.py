"""dask-cuda's options, checked and turned into a plan and each nanny's keywords."""

from __future__ import annotations

import importlib
import importlib.util
import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import dask.config
from dask.utils import format_bytes
from distributed.worker_memory import parse_memory_limit

from moorage import _core
from moorage._core import RequestError
from moorage._options import Listing, PathName, Size, as_flags
from moorage._sharing import notice
from moorage.dask._plugin import WorkerSetup
from moorage.dask._seat import Seat
from moorage.dask._store import SpillStore

#: Options of `moorage run` that dask-cuda has no word for, taken as they are.
OWN_OPTIONS = (
    *("workers_per_gpu", "visible", "bind", "cpus", "share"),
    *("memory", "headroom", "host_limit", "guard"),
)
#: The keyword to show where the planner names one of its flags.
_KEYWORDS = {
    "--devices": "CUDA_VISIBLE_DEVICES",
    "--pool-size": "rmm_pool_size",
    "--pool-limit": "rmm_maximum_pool_size",
    **{"--" + name.replace("_", "-"): name for name in OWN_OPTIONS},
}
_DEFAULT_SHARE = 0.8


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
                _require("cudf", name)
        if self.local_directory:
            _writable_folder(self.local_directory, "local_directory")
        method = dask.config.get("distributed.worker.multiprocessing-method")
        if method != "spawn":
            raise RequestError(
                f"distributed.worker.multiprocessing-method is {method!r}, but a forked worker "
                "cannot be placed before it starts; set it to 'spawn'"
            )
        if os.environ.get("MOORAGE_SIMULATE"):
            # Dask's plots ask NVML for figures, such as utilisation, that are not simulated.
            dask.config.set({"distributed.diagnostics.nvml": False})
        # Keeps the guard from comparing these workers with another cluster's.
        self._job = f"dask-{uuid.uuid4().hex}"
        self._config: dict[str, Any] = {}

    def seats(self, devices: Listing | None, keywords: dict[str, Any]) -> list[Seat]:
        """Plan a worker on each device. Takes moorage's own options out of `keywords`."""
        for name, keyword in [("pool_size", "--pool-size"), ("pool_limit", "--pool-limit")]:
            if name in keywords:
                raise RequestError(f"{name} is called {_KEYWORDS[keyword]} here; use that")
        options = {name: keywords.pop(name, None) for name in OWN_OPTIONS}
        if options["visible"] == "all":
            raise RequestError("visible='all' would put every worker on GPU 0; use rotated or own")
        if self.rmm_managed_memory:
            _set_once(options, "memory", "managed", "rmm_managed_memory")
        if self.rmm_allocator_external_lib_list is not None:
            libraries = _names(self.rmm_allocator_external_lib_list, _LIBRARIES_KEYWORD)
            _set_once(options, "share", _shared_with_rmm(libraries), _LIBRARIES_KEYWORD)
        options |= {
            "devices": devices,
            "visible": options["visible"] or "rotated",
            "pool_size": _size_text(self.rmm_pool_size, "rmm_pool_size"),
            "pool_limit": _size_text(self.rmm_maximum_pool_size, "rmm_maximum_pool_size"),
        }
        try:
            plan = _core.plan(as_flags(options), None)
        except RequestError as error:
            message = re.sub(r"--[a-z-]+", lambda m: _KEYWORDS.get(m[0], m[0]), str(error))
            raise RequestError(message) from None
        for text in plan.notices():
            notice(text)
        return [Seat(plan, worker) for worker in json.loads(plan.json())["workers"]]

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
        transports = {
            "tcp": self.enable_tcp_over_ucx,
            "infiniband": self.enable_infiniband,
            "nvlink": self.enable_nvlink,
        }
        switches = ("enable_tcp_over_ucx", "enable_infiniband", "enable_nvlink", "enable_rdmacm")
        wanted = [name for name in switches if getattr(self, name)]
        if not (given or "").startswith("ucx"):
            if not wanted:
                return given
            if given:
                raise RequestError(f"{wanted[0]} needs protocol 'ucx', not {given!r}; change one")
        _require("distributed_ucxx", wanted[0] if wanted else f"protocol {given!r}")
        importlib.import_module("distributed_ucxx.config").setup_config()
        if False in transports.values() and not any(transports.values()):
            # UCX takes a list of what to use, so turning one off means naming the others.
            transports = {name: value is None for name, value in transports.items()}
        ucx = transports | {
            "rdmacm": self.enable_rdmacm,
            "cuda-copy": any(transports.values()) or None,
            "create-cuda-context": True,
        }
        dask.config.set({f"distributed-ucxx.{k}": v for k, v in ucx.items() if v is not None})
        self._config = {"distributed-ucxx": dask.config.get("distributed-ucxx")}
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
        whole = _own_memory(seat) if seat.has_cuda else None
        pool = seat.worker["pool"]
        room = whole and min(whole - (pool["headroom_bytes"] or 0), pool["limit_bytes"] or whole)
        if limit in ("default", "auto"):
            return room and (room if limit == "auto" else int(room * _DEFAULT_SHARE))
        if whole is None and _size_text(limit, "device_memory_limit"):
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
        _require(library, _LIBRARIES_KEYWORD)
    return ["rmm", *dict.fromkeys(libraries)]


def _set_once(options: dict[str, Any], name: str, value: object, keyword: str) -> None:
    if options[name] not in (None, value):
        raise RequestError(f"{keyword} does not go with {name}={options[name]!r}; leave one out")
    options[name] = value


def _require(module: str, keyword: str) -> None:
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


def _size_text(value: Size | None, keyword: str) -> str | None:
    """dask-cuda's size in our grammar, or None if it means "off"."""
    if value is None:
        return None
    text = "".join(str(value).split())
    text = "1B" if text == "1" else text
    try:
        return text if _core.size_in_bytes(text, None) != 0 else None
    except RequestError as error:
        raise RequestError(f"{keyword}: {error}") from None


def _own_memory(seat: Seat) -> int | None:
    whole: int | None = seat.worker["device"]["memory_bytes"]
    return whole and whole // int(seat.worker["env"]["MOORAGE_WORKERS_PER_GPU"])


def _bytes(value: Size | None, keyword: str, seat: Seat) -> int | None:
    text = _size_text(value, keyword)
    if text is None:
        return None
    size = _core.size_in_bytes(text, _own_memory(seat))
    if size is None:
        raise RequestError(
            f"{keyword}: {text!r} is a share, but GPU {seat.worker['device']['label']} reports no "
            "memory size; give bytes such as 8GiB"
        )
    return size
