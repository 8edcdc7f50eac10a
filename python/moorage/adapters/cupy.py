"""CuPy: a native allocator function, and a stand-in for its default memory pool."""

import contextlib
import gc
import os
import sys
from typing import Any

from moorage import _core
from moorage._streams import cupy_is_per_thread
from moorage.adapters.cupy_hooks import before_a_hook, with_hooks

cupy: Any = sys.modules["cupy"]


def _tally() -> _core.Tally:
    return _core.cupy_tally(cupy.cuda.runtime.getDevice())


def _used_bytes() -> int:
    return _tally().bytes


def _out_of_memory(size: int, limit: int, reason: str) -> Exception:
    error: Exception = cupy.cuda.memory.OutOfMemoryError(size, _used_bytes(), limit)
    error.args = (f"{error} {reason}".rstrip(),)
    return error


def _on_shortage(size: int, reason: str | None) -> None:
    if reason is not None:
        raise _out_of_memory(size, 0, reason) from None
    gc.collect()  # Arrays in reference cycles, as CuPy's own pool does.


_allocator = _core.CupyAllocator(cupy.cuda, _on_shortage, cupy_is_per_thread())


class SharedMemoryPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """What `cupy.get_default_memory_pool()` returns: CuPy's view of the shared pool.

    Free memory is what CuPy has freed since `free_all_blocks`, as far as the pool still has that
    much idle. The base class is never allocated from; it keeps the limits.
    """

    def malloc(self, size: int) -> Any:
        return with_hooks(self._within_limit, size, self.free_bytes)

    def _within_limit(self, size: int) -> Any:
        limit = self.get_limit()
        if limit and _used_bytes() + size > limit:
            gc.collect()
            if _used_bytes() + size > limit:
                raise _out_of_memory(size, limit, "")
        return _allocator.allocate_directly(size)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        super().set_limit(size=size, fraction=fraction)
        self.see_allocations()

    def see_allocations(self) -> None:
        """Puts `malloc` in the way of allocations, which limits and hooks need."""
        _allocator.set_detour(self.malloc)

    def first_allocation(self, size: int) -> Any:
        """CuPy reads its limit from the environment now, and not as it is imported."""
        # Without a limit or a hook, no Python code runs for the later ones.
        _allocator.set_detour(self.malloc if "CUPY_GPU_MEMORY_LIMIT" in os.environ else None)
        return _allocator.allocate(size)

    def used_bytes(self) -> int:
        return _used_bytes()

    def free_bytes(self) -> int:
        return _core.cached_bytes("cupy", cupy.cuda.runtime.getDevice())

    def n_free_blocks(self) -> int:
        return max(1, _tally().peak_blocks - _tally().blocks) if self.free_bytes() else 0

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def free_all_blocks(self, stream: Any = None) -> None:
        _core.empty_cache("cupy", cupy.cuda.runtime.getDevice())
        _tally().reset_peaks()


def attach() -> None:
    # `moorage.attach()` may come after the program has made its choices.
    own_pool = cupy.get_default_memory_pool()
    is_default = cupy.cuda.get_allocator() == own_pool.malloc
    cupy._default_memory_pool = pool = SharedMemoryPool()
    _allocator.set_detour(pool.first_allocation)
    before_a_hook(pool.see_allocations)
    if is_default:
        cupy.cuda.set_allocator(_allocator.allocate)
    # Asking for the limit starts CUDA, and so did setting one. The variable is read later. An
    # import has had no time to set one, and may be in a forked child, which must not call CUDA.
    is_late = not getattr(cupy.__spec__, "_initializing", False)
    if is_late and _core.cuda_has_started() and "CUPY_GPU_MEMORY_LIMIT" not in os.environ:
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
            if limit := own_pool.get_limit():
                pool.set_limit(size=limit)
    if os.environ.get("MOORAGE_MEMORY") == "system":
        _align_numpy()


def _align_numpy() -> None:
    """Kernels can use a NumPy array in place only if it is aligned as device memory is."""
    _core.align_numpy(sys.modules["numpy"]._core._multiarray_umath._ARRAY_API)
