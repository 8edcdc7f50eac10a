"""dask-cuda's `CUDAWorker`. docs/guides/clusters.md says what each keyword does here."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

import dask.config
from distributed import Nanny, Security
from distributed.deploy.cluster import Cluster
from distributed.utils import parse_ports

from moorage._core import RequestError
from moorage._options import PathName, Size
from moorage.dask._keywords import check_keywords, nanny_class_for, scheme_of
from moorage.dask._settings import Settings, at_least_one, host_limit, releases_on_error


class CUDAWorker:
    """One placed worker for each GPU of this machine, joining a scheduler that already runs.

    Make it inside an event loop, and await it. Other keywords are as for `LocalCUDACluster`, or go
    to each `Nanny`.
    """

    @releases_on_error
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
        settings = self._settings = Settings.among(locals())
        at_least_one(nthreads, "nthreads")
        if isinstance(scheduler, Cluster):
            scheduler = scheduler.scheduler_address
        address = scheduler or dask.config.get("scheduler-address", None)
        if not address and not scheduler_file:
            raise RequestError("no scheduler is named; give its address or a scheduler file")
        if enable_nvlink and rmm_managed_memory:
            raise RequestError("managed memory cannot travel by NVLink; leave one of them out")
        protocol = settings.protocol(kwargs.pop("protocol", None) or scheme_of(address))
        seats = settings.seats(kwargs.pop("CUDA_VISIBLE_DEVICES", None), kwargs)
        check_keywords(kwargs, worker_class, CUDAWorker)
        limit = host_limit(memory_limit, len(seats))
        nanny_class, given = nanny_class_for(worker_class)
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
            self._let_go()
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
        self._let_go()

    async def close(self, timeout: float = 5) -> None:
        try:
            await asyncio.gather(*(nanny.close(timeout=timeout) for nanny in self.nannies))
        finally:
            self._let_go()

    def _let_go(self) -> None:
        self._settings.release()
        if self._pid_file is not None:
            self._pid_file.unlink(missing_ok=True)
            self._pid_file = None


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
