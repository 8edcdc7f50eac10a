"""Numba: an external memory manager."""

import contextlib
import ctypes
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from moorage import _core
from moorage._sharing import stays_outside

cuda: Any = sys.modules["numba.cuda"]
_CUDA_ERROR_OUT_OF_MEMORY = 2


def _out_of_memory(reason: str) -> Exception:
    driver = cuda.cudadrv.driver
    code = getattr(getattr(driver, "binding", None), "CUresult", int)(_CUDA_ERROR_OUT_OF_MEMORY)
    message = f"Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY. {reason}"
    error: Exception = driver.CudaAPIError(code, message)
    return error


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    interface_version = 1

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._buffers: set[_core.Buffer] = set()
        self._deferrals = 0
        self._deferred: list[_core.Buffer] = []

    def initialize(self) -> None:
        """The pool starts at the first allocation."""

    def memalloc(self, size: int) -> Any:
        try:
            buffer = self._take(size)
        except MemoryError:
            gc.collect()
            try:
                buffer = self._take(size)
            except MemoryError as error:
                raise _out_of_memory(str(error)) from None
        self._buffers.add(buffer)
        pointer, free = ctypes.c_void_p(buffer.ptr), functools.partial(self._free, buffer)
        return cuda.MemoryPointer(weakref.proxy(self.context), pointer, size, finalizer=free)

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(*_core.memory_info(self._device))

    def get_ipc_handle(self, memory: Any) -> Any:
        try:
            return super().get_ipc_handle(memory)
        except cuda.cudadrv.driver.CudaAPIError as error:
            raise _core.Error(
                "Numba's IPC needs the guard and device memory, or else --memory plain"
            ) from error

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        """Meanwhile, the memory of a deleted array keeps its values."""
        self._deferrals += 1
        try:
            with super().defer_cleanup():
                yield
        finally:
            self._deferrals -= 1
            while self._deferred and not self._deferrals:
                self._free(self._deferred.pop())

    def reset(self) -> None:
        """`cuda.close()` ends the context next, so the pool should hold nothing of it."""
        super().reset()
        while self._buffers:
            self._buffers.pop().free()
        if self.context is not None:
            _core.empty_cache("numba", self._device)

    @property
    def _device(self) -> int:
        return int(self.context.device.id)

    def _free(self, buffer: _core.Buffer) -> None:
        if self._deferrals:
            self._deferred.append(buffer)
            return
        self._buffers.discard(buffer)
        buffer.free()

    def _take(self, size: int) -> _core.Buffer:
        # Numba does not say which stream will use the memory.
        return _core.Buffer(size, "numba", self._device, _core.ANY_STREAM)


def attach() -> None:
    driver = cuda.cudadrv.driver
    if getattr(driver, "_memory_manager", None) not in (None, driver.NumbaCUDAMemoryManager):
        raise _core.Error("the program chose another memory manager")
    cuda.set_memory_manager(MemoryManager)
    ensure_manager = driver._ensure_memory_manager

    @functools.wraps(ensure_manager)
    def yield_to_the_settings() -> None:
        """Numba reads this setting as it makes a context, and only if no manager has been set."""
        chosen = driver.config.CUDA_MEMORY_MANAGER
        if chosen != "default" and driver._memory_manager is MemoryManager:
            stays_outside("numba", f"NUMBA_CUDA_MEMORY_MANAGER is {chosen!r}")
            driver._memory_manager = None
        ensure_manager()

    driver._ensure_memory_manager = yield_to_the_settings
