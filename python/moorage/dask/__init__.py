"""Dask workers, one per GPU, with dask-cuda's keywords. Needs `pip install "moorage[dask]"`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moorage.dask._cluster import CUDAWorker, LocalCUDACluster
    from moorage.dask._verify import DuplicateDeviceError, verify

__all__ = ["CUDAWorker", "DuplicateDeviceError", "LocalCUDACluster", "verify"]


def __getattr__(name: str) -> Any:
    # On first use, because a starting worker and every `dask` command import this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "_cluster" if name in ("CUDAWorker", "LocalCUDACluster") else "_verify"
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("dask", "distributed"):
            raise
        raise ModuleNotFoundError(
            'Dask is not installed; run `pip install "moorage[dask]"`', name=error.name
        ) from error
