"""RMM, and so cuDF and the rest of RAPIDS: puts our resources where RMM would put its own."""

import functools
import importlib
import inspect
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from moorage import _core
from moorage._boot._moorage_imports import after_import
from moorage._sharing import exceeds_the_gpu, notice, serves_cuda_malloc, stays_outside
from moorage.adapters.bridge import say_on_top_of_pool
from moorage.adapters.rmm_resources import Maker, callback_resource, native_maker, pool_on
from moorage.adapters.rmm_resources import bridge as bridge

rmm: Any = sys.modules["rmm"]
#: Devices to set a resource for when nothing says how many there are. Counting would start CUDA.
_MOST_DEVICES = 16
_OLDEST = (25, 12)


def _runtime() -> Any:
    return importlib.import_module("rmm._cuda.gpu")


def _bytes(size: int | str | None) -> int | None:
    return _core.size_in_bytes(size, None) if isinstance(size, str) else size


def _notice_if_managed(resource: Any) -> None:
    while hasattr(resource, "upstream_mr"):
        resource = resource.upstream_mr
    if isinstance(resource, rmm.mr.ManagedMemoryResource):
        stays_outside("rmm", "the program chose managed memory")


def _starts_as_pool() -> bool:
    """In these modes the user has chosen how to hold more than the GPU does. A pool in place keeps
    cudf.pandas and its like from choosing managed memory."""
    return exceeds_the_gpu() and "CUDF_PANDAS_RMM_MODE" not in os.environ


class _Resources:
    """The resource of each device."""

    def __init__(self, make: Maker) -> None:
        self._make = make
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = range(_MOST_DEVICES if visible is None else len(visible.split(",")))
        as_pool = _starts_as_pool()
        self._first = {
            device: pool_on(make(device, True)) if as_pool else make(device, False)
            for device in devices
        }
        self._named: list[int] = []  # By the last `reinitialize`.

    def replace_defaults(self) -> None:
        for device, resource in self._first.items():
            if type(rmm.mr.get_per_device_resource(device)) is rmm.mr.CudaMemoryResource:
                rmm.mr.set_per_device_resource(device, resource)

    def reinitialize(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        options = inspect.signature(original).bind(*args, **kwargs).arguments
        devices = 0 if options.get("devices") is None else options["devices"]
        self._named = options["devices"] = [devices] if isinstance(devices, int) else list(devices)
        if options.get("managed_memory"):
            stays_outside("rmm", "the program chose managed memory")
            original(**options)
        else:
            # It runs the program's hooks and checks the devices, and takes no memory.
            original(**{**options, "pool_allocator": False, "logging": False})
            for device in self._named:
                rmm.mr.set_per_device_resource(device, self._as_asked(device, options))
        self.replace_defaults()

    def _as_asked(self, device: int, options: dict[str, Any]) -> Any:
        if options.get("pool_allocator"):
            sizes = (_bytes(options.get(f"{name}_pool_size")) for name in ("initial", "maximum"))
            resource = pool_on(self._make(device, True), *sizes)
        else:
            resource = self._first.get(device) or self._make(device, False)
        if not options.get("logging"):
            return resource
        # The file is named after the current device.
        before = _runtime().getDevice()
        _runtime().setDevice(device)
        try:
            return rmm.mr.LoggingResourceAdaptor(resource, options.get("log_file_name"))
        finally:
            _runtime().setDevice(before)

    def _is_in_use(self, device: int) -> bool:
        """RMM takes every device with a resource to be in use, but we have given each one."""
        return (
            device in self._named
            or rmm.mr.get_per_device_resource(device) is not self._first.get(device)
            or device == _runtime().getDevice()
        )

    def get_log_filenames(self, original: Callable[[], dict[int, Any]], /) -> dict[int, Any]:
        return {device: name for device, name in original().items() if self._is_in_use(device)}

    def enable_logging(self, _: object, /, log_file_name: str | None = None) -> None:
        for device, name in rmm.get_log_filenames().items():
            if name is None:
                resource = rmm.mr.get_per_device_resource(device)
                logged = rmm.mr.LoggingResourceAdaptor(resource, log_file_name)
                rmm.mr.set_per_device_resource(device, logged)


def _set_resource(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _notice_if_managed(kwargs["mr"] if "mr" in kwargs else args[-1])


def _replace(name: str, replacement: Callable[..., Any]) -> None:
    """Wherever RMM offers that function. The replacement gets it as its first argument."""
    modules = [rmm, rmm.mr, sys.modules.get("rmm.rmm")]
    original = next(getattr(module, name) for module in modules if hasattr(module, name))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    for module in modules:
        if hasattr(module, name):
            setattr(module, name, wrapper)


def _count_cupy_apart() -> None:
    """cuDF and cuML make CuPy allocate through RMM. It still does, but under its own name."""
    module: Any = sys.modules["rmm.allocators.cupy"]
    original, cupy = module.rmm_cupy_allocator, module.cupy

    @functools.wraps(original)
    def allocate(nbytes: int) -> Any:
        for_cupy = getattr(rmm.mr.get_current_device_resource(), "for_cupy", None)
        if for_cupy is None or nbytes == 0:
            return original(nbytes)
        stream = module.Stream(obj=cupy.cuda.get_current_stream())
        buffer = rmm.DeviceBuffer(size=nbytes, stream=stream, mr=for_cupy())
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(buffer.ptr, nbytes, buffer), 0)

    if cupy is not None:
        module.rmm_cupy_allocator = allocate


def _install(resources: _Resources) -> None:
    resources.replace_defaults()
    _replace("enable_logging", resources.enable_logging)
    _replace("get_log_filenames", resources.get_log_filenames)
    _replace("set_current_device_resource", _set_resource)
    _replace("set_per_device_resource", _set_resource)


def attach() -> None:
    if tuple(int(part) for part in rmm.__version__.split(".")[:2]) < _OLDEST:
        raise _core.Error(f"version {rmm.__version__} is too old; moorage needs 25.12")
    make: Maker
    try:
        make = native_maker()
    except (_core.Error, OSError, subprocess.TimeoutExpired) as error:
        if serves_cuda_malloc("rmm"):
            say_on_top_of_pool("rmm", "resources", error)
            os.environ["MOORAGE_SERVE_RMM"] = "1"
            if _starts_as_pool():
                _install(_Resources(lambda *_: rmm.mr.CudaMemoryResource()))
            return
        make = callback_resource
        notice(
            f"rmm reaches the pool through Python, because {error}. That is slower, and C++ "
            "threads that allocate while Python waits for them with the GIL held will deadlock."
        )
    os.environ.pop("MOORAGE_SERVE_RMM", None)  # Inherited, perhaps.
    resources = _Resources(make)
    _install(resources)
    _replace("reinitialize", resources.reinitialize)
    after_import("rmm.allocators.cupy", _count_cupy_apart)
