"""dask-cuda's two classes. docs/dask-cuda.md says what each keyword does here."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

import dask.config
from distributed import LocalCluster, Nanny, Security
from distributed.deploy.cluster import Cluster
from distributed.utils import import_term, parse_ports

from moorage._core import RequestError
from moorage._options import Listing, PathName, Size
from moorage.dask._nanny import PlacedNanny
from moorage.dask._seat import Seat
from moorage.dask._settings import Settings, at_least_one, host_limit


class LocalCUDACluster(LocalCluster):
    """A scheduler, and one placed worker for each GPU of this machine.

    Takes dask-cuda's keywords, those of `LocalCluster`, and of moorage's own options
    `workers_per_gpu`, `visible`, `bind`, `cpus`, `share`, `memory`, `headroom`, `host_limit` and
    `guard`. Raises `moorage.RequestError` for any that it cannot honour.
    """

    def __init__(
        self,
        CUDA_VISIBLE_DEVICES: Listing | None = None,
        n_workers: int | None = None,
        threads_per_worker: int = 1,
        memory_limit: Size | None = "auto",
        device_memory_limit: Size | None = "default",
        enable_cudf_spill: bool = False,
        cudf_spill_stats: int = 0,
        local_directory: PathName | None = None,
        protocol: str | None = None,
        enable_tcp_over_ucx: bool | None = None,
        enable_infiniband: bool | None = None,
        enable_nvlink: bool | None = None,
        enable_rdmacm: bool | None = None,
        rmm_pool_size: Size | None = None,
        rmm_maximum_pool_size: Size | None = None,
        rmm_managed_memory: bool = False,
        rmm_async: bool = False,
        rmm_allocator_external_lib_list: str | Iterable[str] | None = None,
        rmm_release_threshold: Size | None = None,
        rmm_log_directory: PathName | None = None,
        rmm_track_allocations: bool = False,  # The pool always tracks them.
        log_spilling: bool = False,
        pre_import: str | Iterable[str] | None = None,
        **kwargs: Any,
    ) -> None:
        settings = Settings.among(locals())
        at_least_one(threads_per_worker, "threads_per_worker")
        if kwargs.pop("processes", True) is False:
            raise RequestError("processes=False would put all workers on one GPU; leave it out")
        protocol = settings.protocol(protocol or _scheme(kwargs.get("host")))
        seats = settings.seats(CUDA_VISIBLE_DEVICES, kwargs)
        count = len(seats) if n_workers is None else at_least_one(n_workers, "n_workers")
        if count > len(seats):
            raise RequestError(_too_many(count, len(seats)))
        self.memory_limit = host_limit(memory_limit, count)
        nanny_class, given = _nanny_class(kwargs.pop("worker_class", None))
        given |= {name: kwargs.pop(name) for name in _EXTENDED if name in kwargs}
        self._nanny_keywords = {
            _name_of(seat): settings.nanny_keywords(seat, self.memory_limit, given)
            for seat in seats
        }
        self.cuda_visible_devices = list(self._nanny_keywords)
        _set_cudf_options(settings.cudf_options())

        self._first_count = count
        super().__init__(
            n_workers=0,
            threads_per_worker=threads_per_worker,
            memory_limit=self.memory_limit,
            processes=True,
            local_directory=local_directory,
            protocol=protocol,
            worker_class=nanny_class,
            **kwargs,
        )

    async def _start(self) -> None:
        # Here, so that Dask starts these workers, and cleans up if they fail, as it does its own.
        while len(self.worker_spec) < self._first_count:
            self.worker_spec.update(self.new_worker_spec())
        self._first_count = 0
        await super()._start()

    def new_worker_spec(self) -> dict[int | str, dict[str, Any]]:
        """A worker for the first device that has none."""
        for name, keywords in self._nanny_keywords.items():
            if name not in self.worker_spec:
                return {name: {**self.new_spec, "options": self.new_spec["options"] | keywords}}
        raise RequestError(_too_many(len(self.worker_spec) + 1, len(self._nanny_keywords)))

    def scale(self, n: int = 0, memory: Any = None, cores: int | None = None) -> Any:
        if n > len(self._nanny_keywords):
            raise RequestError(_too_many(n, len(self._nanny_keywords)))
        return super().scale(n, memory, cores)

    def adapt(self, *arguments: Any, **options: Any) -> Any:
        """As `LocalCluster.adapt`, but never to more workers than there are devices for."""
        if len(arguments) < 3:
            most = len(self._nanny_keywords)
            options["maximum"] = min(options.get("maximum", most), most)
        return super().adapt(*arguments, **options)


class CUDAWorker:
    """One placed worker for each GPU of this machine, joining a scheduler that already runs.

    Make it inside an event loop, and await it. Other keywords are as for `LocalCUDACluster`, or go
    to each `Nanny`.
    """

    def __init__(
        self,
        scheduler: str | Cluster | None = None,
        host: str | None = None,
        listen_address: str | None = None,
        contact_address: str | None = None,
        nthreads: int = 1,
        name: object = None,
        memory_limit: Size | None = "auto",
        device_memory_limit: Size | None = "default",
        enable_cudf_spill: bool = False,
        cudf_spill_stats: int = 0,
        rmm_pool_size: Size | None = None,
        rmm_maximum_pool_size: Size | None = None,
        rmm_managed_memory: bool = False,
        rmm_async: bool = False,
        rmm_allocator_external_lib_list: str | Iterable[str] | None = None,
        rmm_release_threshold: Size | None = None,
        rmm_log_directory: PathName | None = None,
        rmm_track_allocations: bool = False,  # The pool always tracks them.
        pid_file: PathName | None = None,
        resources: str | Mapping[str, float] | None = None,
        dashboard: bool = True,
        dashboard_address: str | None = ":0",
        local_directory: PathName | None = None,
        scheduler_file: PathName | None = None,
        interface: str | None = None,
        preload: str | Iterable[str] | None = None,
        dashboard_prefix: str | None = None,
        security: Security | None = None,
        enable_tcp_over_ucx: bool | None = None,
        enable_infiniband: bool | None = None,
        enable_nvlink: bool | None = None,
        enable_rdmacm: bool | None = None,
        worker_class: type | str | None = None,
        pre_import: str | Iterable[str] | None = None,
        worker_port: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        log_spilling = kwargs.pop("log_spilling", False)
        settings = Settings.among(locals())
        at_least_one(nthreads, "nthreads")
        if isinstance(scheduler, Cluster):
            scheduler = scheduler.scheduler_address
        address = scheduler or dask.config.get("scheduler-address", None)
        if not address and not scheduler_file:
            raise RequestError("no scheduler is named; give its address or a scheduler file")
        if enable_nvlink and rmm_managed_memory:
            raise RequestError("managed memory cannot travel by NVLink; leave one of them out")
        protocol = settings.protocol(kwargs.pop("protocol", None) or _scheme(address))
        seats = settings.seats(kwargs.pop("CUDA_VISIBLE_DEVICES", None), kwargs)
        limit = host_limit(memory_limit, len(seats))
        nanny_class, given = _nanny_class(worker_class)
        listeners = _listeners(
            len(seats), host, interface, worker_port, listen_address, contact_address
        )
        given |= {
            "scheduler_file": scheduler_file,
            "nthreads": nthreads,
            "resources": _resources(resources),
            "dashboard": dashboard,
            "dashboard_address": dashboard_address,
            "http_prefix": dashboard_prefix or "/",
            "local_directory": local_directory,
            "preload": [preload] if isinstance(preload, str) else list(preload or ()) or None,
            "security": security,
            "protocol": protocol,
            **kwargs,
        }
        keywords: list[dict[str, Any]] = [
            settings.nanny_keywords(seat, limit, given | listener)
            | {"name": name if name is None or len(seats) == 1 else f"{name}-{index}"}
            for index, (seat, listener) in enumerate(zip(seats, listeners, strict=True))
        ]
        self._pid_file = _write_pid_file(pid_file) if pid_file else None
        try:
            self.nannies: list[Nanny] = [nanny_class(scheduler, **one) for one in keywords]
        except BaseException:
            self._remove_pid_file()
            raise

    def __await__(self) -> Generator[Any, None, CUDAWorker]:
        return self.start().__await__()

    async def __aenter__(self) -> CUDAWorker:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> CUDAWorker:
        """Start every worker. If one fails, close them all and raise its error."""
        for outcome in await asyncio.gather(*self.nannies, return_exceptions=True):
            if isinstance(outcome, BaseException):
                await self.close()
                raise outcome
        return self

    async def finished(self) -> None:
        await asyncio.gather(*(nanny.finished() for nanny in self.nannies))
        self._remove_pid_file()

    async def close(self, timeout: float = 5) -> None:
        try:
            await asyncio.gather(*(nanny.close(timeout=timeout) for nanny in self.nannies))
        finally:
            self._remove_pid_file()

    def _remove_pid_file(self) -> None:
        if self._pid_file is not None:
            self._pid_file.unlink(missing_ok=True)
            self._pid_file = None


#: A nanny's keywords that we add to, where the user may have given some too.
_EXTENDED = ("env", "data", "plugins", "config")


def _too_many(asked: int, most: int) -> str:
    return f"{asked} workers are more than the {most} that have a GPU; share with workers_per_gpu"


def _scheme(address: object) -> str | None:
    return address.split("://")[0] if isinstance(address, str) and "://" in address else None


def _name_of(seat: Seat) -> int | str:
    """A whole GPU's index, as in dask-cuda; "7:1" for a slice; "3-1" for a GPU's second worker."""
    label: str = seat.worker["device"]["label"]
    sharers = int(seat.worker["env"]["MOORAGE_WORKERS_PER_GPU"])
    if sharers > 1:
        return f"{label}-{seat.worker['local_rank'] % sharers}"
    return int(label) if label.isdigit() else label


def _nanny_class(worker_class: Any) -> tuple[type[PlacedNanny], dict[str, Any]]:
    """The class that starts each worker, and the keywords that it needs for `worker_class`."""
    if isinstance(worker_class, str):
        try:
            worker_class = import_term(worker_class)
        except (ImportError, AttributeError, ValueError) as error:
            raise RequestError(
                f"worker_class: cannot import {worker_class!r} ({error}); give module.Class"
            ) from None
    if worker_class in (None, Nanny):
        return PlacedNanny, {}
    if not callable(worker_class):
        raise RequestError(f"worker_class is {worker_class!r}; give a Worker or Nanny class")
    if isinstance(worker_class, type) and issubclass(worker_class, Nanny):
        return type(worker_class.__name__, (PlacedNanny, worker_class), {}), {}
    # LocalCluster keeps the keyword `worker_class` for itself, so it travels with each spec.
    return PlacedNanny, {"worker_class": worker_class}


def _set_cudf_options(options: Mapping[str, object]) -> None:
    """The client unpickles results, so it must spill as the workers do."""
    for name, value in options.items():
        os.environ.setdefault("RAPIDS_NO_INITIALIZE", "True")
        importlib.import_module("cudf").set_option(name, value)


def _listeners(
    count: int,
    host: str | None,
    interface: str | None,
    port: int | str | None,
    listen_address: str | None,
    contact_address: str | None,
) -> list[dict[str, Any]]:
    """Where each of `count` workers listens, as keywords for its nanny."""
    if host and interface:
        raise RequestError("host and interface both say where to listen; give one")
    if contact_address and not listen_address:
        raise RequestError("contact_address needs listen_address; give both")
    if listen_address:
        if host or interface or port:
            raise RequestError("listen_address replaces host, interface and worker_port; give one")
        if count > 1:
            raise RequestError(f"{count} workers cannot share listen_address; use worker_port")
        return [_listener_at(listen_address) | {"contact_address": contact_address}]
    ports: list[Any] = [0] * count
    if port and str(port) != "0":
        try:
            ports = parse_ports(port)
        except (ValueError, TypeError):
            raise RequestError(f"worker_port is {port!r}; write 9000 or 9000:9007") from None
        if len(ports) < count:
            first = ports[0] or 0
            raise RequestError(
                f"worker_port {port!r} is too few for {count} workers; "
                f"give {first}:{first + count - 1}"
            )
    # Each takes the first free port of its own part of the range.
    parts = [ports[index::count] for index in range(count)]
    return [{"host": host, "interface": interface, "worker_port": part} for part in parts]


def _listener_at(address: str) -> dict[str, Any]:
    # A Nanny stores its `listen_address` and does nothing with it.
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not host or not port.isdigit():
        raise RequestError(f"listen_address is {address!r}; write tcp://HOST:PORT")
    return {"host": host, "worker_port": int(port)}


def _resources(given: str | Mapping[str, float] | None) -> dict[str, float] | None:
    if not isinstance(given, str):
        return dict(given) if given else None
    with contextlib.suppress(ValueError):
        pairs = (pair.split("=") for pair in given.replace(",", " ").split())
        return {name: float(amount) for name, amount in pairs} or None
    raise RequestError(f"resources is {given!r}; write names and amounts, as in 'GPU=1 MEM=8e9'")


def _write_pid_file(name: PathName) -> Path:
    path = Path(name).absolute()
    try:
        path.write_text(str(os.getpid()))
    except OSError as error:
        raise RequestError(
            f"pid_file: cannot write {str(path)!r} ({error.strerror}); choose another"
        ) from None
    return path
