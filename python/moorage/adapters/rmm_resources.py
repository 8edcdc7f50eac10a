"""RMM resources on the shared pool.

Code such as cudf.pandas and cuml.accel looks at the current resource's class to learn what the
program has chosen. So each resource here answers `isinstance` as the one that it stands in for.
"""

import contextlib
import ctypes
import functools
import importlib.util
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moorage import _core
from moorage._streams import handle_of
from moorage.adapters.bridge import HOME, Bridge

rmm: Any = sys.modules["rmm"]
#: Makes a resource from a device's ordinal and whether frees are in stream order. RMM's pools free
#: so. Its first resource calls `cudaFree`, which waits for every stream.
Maker = Callable[[int, bool], Any]
#: By device, the initial sizes of the pools that the program has now.
_reserved: Counter[int] = Counter()


def _package_folder(name: str) -> Path:
    """The folder of a RAPIDS wheel, or the environment's own in a conda installation."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else Path(sys.prefix)


def bridge() -> Bridge:
    home = _package_folder("librmm")
    return Bridge(
        source=HOME / "bridges/rmm/resource.cpp",
        identity=f"{rmm.__version__} {rmm.__git_commit__} {home.name}",
        flags=[],
        includes=[
            home / "include/rapids",
            home / "include",
            _package_folder("rapids_logger") / "include",
        ],
        libraries=list(home.glob("lib*/librmm.so")),
    )


def _seeming(name: str) -> Any:
    """For `__class__`, which `isinstance` asks after the real type. RMM's Cython does not."""
    return property(lambda _: getattr(rmm.mr, name))


class NativeResource(rmm.mr.DeviceMemoryResource):  # type: ignore[misc]
    """The shared pool of one device."""

    __class__ = _seeming("CudaMemoryResource")
    device: int
    #: Gives the same resource, counted under CuPy's name.
    for_cupy: Callable[[], Any]


class CallbackResource(rmm.mr.CallbackMemoryResource):  # type: ignore[misc]
    """The same through Python, where there is no bridge."""

    __class__ = _seeming("CudaMemoryResource")
    device: int


def native_maker() -> Maker:
    bind = bridge().load().moorage_rmm_bind
    bind.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_int, ctypes.c_bool]
    bind.restype = ctypes.c_char_p
    # RMM has no way to wrap a C++ resource from outside its own Cython. Its class holds just a
    # reference to one, after the object's header and Cython's method table; the bridge checks that
    # the size is right before it writes there.
    offset = object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)
    size = rmm.mr.DeviceMemoryResource.__basicsize__ - offset

    @functools.cache
    def make(device: int, is_ordered: bool, library: bytes = b"rmm") -> Any:
        resource = NativeResource()
        if reason := bind(id(resource) + offset, size, library, device, is_ordered):
            raise _core.Error(reason.decode())
        resource.device = device
        resource.for_cupy = functools.partial(make, device, is_ordered, b"cupy")
        return resource

    make(0, False)  # A layout that does not fit shows now.
    return make


@functools.cache
def callback_resource(device: int, is_ordered: bool) -> Any:
    buffers: dict[int, _core.Buffer] = {}
    name_of = handle_of if is_ordered else lambda _: _core.ANY_STREAM

    def allocate(size: int, stream: Any) -> int:
        buffer = _core.Buffer(size, "rmm", device, name_of(stream))
        buffers[buffer.ptr] = buffer
        return buffer.ptr

    def deallocate(pointer: int, size: int, stream: Any) -> None:
        buffer = buffers.pop(pointer, None)
        if buffer is not None and (handle := name_of(stream)) != buffer.stream:
            buffer.record_stream(handle)

    resource = CallbackResource(allocate, deallocate)
    resource.device = device
    return resource


@functools.cache
def _pool_class() -> Any:
    class PoolResource(rmm.mr.LimitingResourceAdaptor):  # type: ignore[misc]
        """In place of RMM's pool, which would keep from other libraries what it has freed."""

        __class__ = _seeming("PoolMemoryResource")
        initial_bytes = 0

        def pool_size(self) -> int:
            return int(max(self.initial_bytes, self.get_allocated_bytes()))

    return PoolResource


def _reserve(device: int, change: int) -> None:
    """`pool_size()` calls a pool's initial size reserved, so the free figure leaves that out."""
    _reserved[device] += change
    with contextlib.suppress(_core.Error):  # A forked child has no figures.
        _core.report_reserved("rmm", device, _reserved[device])


def pool_on(upstream: Any, initial_bytes: int | None = None, most_bytes: int | None = None) -> Any:
    resource = _pool_class()(upstream, sys.maxsize if most_bytes is None else most_bytes)
    if initial_bytes:
        resource.initial_bytes = initial_bytes
        _reserve(upstream.device, initial_bytes)
        weakref.finalize(resource, _reserve, upstream.device, -initial_bytes)
    # Under a cap, CuPy's arrays must pass through it.
    if most_bytes is None and hasattr(upstream, "for_cupy"):
        resource.for_cupy = upstream.for_cupy
    return resource
