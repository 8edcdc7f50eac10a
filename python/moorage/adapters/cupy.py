"""CuPy: a native allocator function, and a stand-in for its default memory pool."""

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


_allocate = _core.CupyAllocator(cupy.cuda, _on_shortage, cupy_is_per_thread()).allocate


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
        return _allocate(size)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        super().set_limit(size=size, fraction=fraction)
        self.see_allocations()

    def see_allocations(self) -> None:
        """Puts `malloc` in the way of allocations, which limits and hooks need."""
        if cupy.cuda.get_allocator() == _allocate:
            cupy.cuda.set_allocator(self.malloc)

    def used_bytes(self) -> int:
        return _used_bytes()

    def free_bytes(self) -> int:
        stats = _core.pool_stats(cupy.cuda.runtime.getDevice())
        idle = max(0, stats["held_bytes"] - stats["live_bytes"])
        return min(idle, _tally().peak_bytes - _used_bytes())

    def n_free_blocks(self) -> int:
        return max(1, _tally().peak_blocks - _tally().blocks) if self.free_bytes() else 0

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def free_all_blocks(self, stream: Any = None) -> None:
        _core.pool_trim(cupy.cuda.runtime.getDevice(), 0)
        _tally().reset_peaks()


def attach() -> None:
    cupy._default_memory_pool = pool = SharedMemoryPool()
    before_a_hook(pool.see_allocations)
    # Without a limit or a hook, no Python code runs for an allocation.
    cupy.cuda.set_allocator(pool.malloc if "CUPY_GPU_MEMORY_LIMIT" in os.environ else _allocate)
    if os.environ.get("MOORAGE_MEMORY") == "system":
        _align_numpy()


def _align_numpy() -> None:
    """Kernels can use a NumPy array in place only if it is aligned as device memory is."""
    _core.align_numpy(sys.modules["numpy"]._core._multiarray_umath._ARRAY_API)
