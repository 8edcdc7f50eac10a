"""dask-cuda's `LocalCUDACluster`. docs/guides/clusters.md says what each keyword does here."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from distributed import LocalCluster

from moorage._core import RequestError
from moorage._options import Listing, PathName, Size
from moorage.dask._keywords import check_keywords, nanny_class_for, scheme_of
from moorage.dask._settings import Settings, at_least_one, host_limit, releases_on_error


class LocalCUDACluster(LocalCluster):
    """A scheduler, and one placed worker for each GPU of this machine.

    Takes dask-cuda's keywords, those of `LocalCluster`, the options of `moorage.attach`, and
    `devices` and `visible`. Raises `moorage.RequestError` for any that it cannot honour.
    """

    @releases_on_error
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
        settings = self._settings = Settings.among(locals())
        at_least_one(threads_per_worker, "threads_per_worker")
        if kwargs.pop("processes", True) is False:
            raise RequestError("processes=False would put all workers on one GPU; leave it out")
        protocol = settings.protocol(protocol or scheme_of(kwargs.get("host")))
        seats = settings.seats(CUDA_VISIBLE_DEVICES, kwargs)
        count = len(seats) if n_workers is None else at_least_one(n_workers, "n_workers")
        if count > len(seats):
            raise RequestError(_too_many(count, len(seats)))
        self.memory_limit = host_limit(memory_limit, count)
        worker_class = kwargs.pop("worker_class", None)
        check_keywords(kwargs, worker_class, LocalCUDACluster, LocalCluster)
        nanny_class, given = nanny_class_for(worker_class)
        given |= {name: kwargs.pop(name) for name in _EXTENDED if name in kwargs}
        self._nanny_keywords = {
            seat.name: settings.nanny_keywords(seat, self.memory_limit, given) for seat in seats
        }

        # What programs read from dask-cuda's cluster. Changing them has no effect here.
        self.cuda_visible_devices = list(self._nanny_keywords)
        store = self._nanny_keywords[seats[0].name]["data"]
        self.device_memory_limit = (
            None if given.get("data") is not None else store[1]["device_limit"]
        )
        self.enable_cudf_spill = enable_cudf_spill
        self.cudf_spill_stats = cudf_spill_stats
        self.rmm_pool_size = rmm_pool_size
        self.rmm_maximum_pool_size = rmm_maximum_pool_size
        self.rmm_managed_memory = rmm_managed_memory
        self.rmm_async = rmm_async
        self.rmm_release_threshold = rmm_release_threshold
        self.rmm_allocator_external_lib_list = settings.rmm_allocator_external_lib_list
        self.rmm_log_directory = rmm_log_directory
        self.rmm_track_allocations = rmm_track_allocations
        self.pre_import = pre_import
        self.host = kwargs.get("host")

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

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            self._settings.release()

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


#: A nanny's keywords that we add to, where the user may have given some too.
_EXTENDED = ("env", "data", "plugins", "config")


def _too_many(asked: int, most: int) -> str:
    return f"{asked} workers are more than the {most} that have a GPU; share with workers_per_gpu"


def _set_cudf_options(options: Mapping[str, object]) -> None:
    """The client unpickles results, so it must spill as the workers do."""
    for name, value in options.items():
        os.environ.setdefault("RAPIDS_NO_INITIALIZE", "True")
        importlib.import_module("cudf").set_option(name, value)
