"""JAX accepts no allocator, but it has one that uses CUDA's stream-ordered calls, and the guard
serves those from the pool. That one is chosen as JAX starts its GPU client, so that settings made
after `import jax` count, and no child process inherits the choice.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from moorage._sharing import exceeds_the_gpu, is_served, stays_outside
from moorage.adapters import xla_settings

#: Tells the pool to refuse JAX more than its fraction, as JAX's default allocator does.
_CAPS = "MOORAGE_XLA_FRACTION_CAPS"
_CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115


def _a_gpu_lacks_mempools() -> bool:
    """Some virtual GPUs do, and XLA's stream-ordered allocator aborts on them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False  # JAX has its own words for that.
    count, has_them = ctypes.c_int(0), ctypes.c_int(1)
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    for device in range(count.value):
        attribute = _CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        driver.cuDeviceGetAttribute(ctypes.byref(has_them), attribute, device)
        if not has_them.value:
            return True
    return False


def _for_the_pool(options: Mapping[str, Any]) -> Mapping[str, Any]:
    os.environ.pop(_CAPS, None)
    flags = xla_settings.flags()
    if reason := xla_settings.need_of_own_allocator(options, flags):
        stays_outside("jax", reason)
        return options
    try:
        share = xla_settings.share_of_gpu(options, flags)
    except ValueError:
        return options  # XLA refuses it, and says why.
    if not is_served("jax"):
        stays_outside("jax", "only the guard can serve it, and this process has none")
        # Only a preallocated arena grows past its first fraction.
        return options if share.grows else {"preallocate": False, **options}
    if options.get("allocator") == "cuda_async":
        return options
    if _a_gpu_lacks_mempools():
        stays_outside("jax", "a GPU has no stream-ordered allocator")
        return options
    # Only with preallocation does it report `bytes_limit`. The pool gives that no memory.
    chosen = {**options, "allocator": "cuda_async", "preallocate": True}
    # The default fraction would defeat a mode that is there to hold more than the GPU does.
    if share.most >= 1 or (share.is_default and exceeds_the_gpu()):
        return chosen
    os.environ[_CAPS] = "1"
    if not share.is_default:
        chosen.pop("memory_fraction_policy", None)
        chosen["memory_fraction"] = share.most
    return chosen


def attach() -> None:
    backends: Any = sys.modules["jax._src.xla_bridge"]
    if backends.backends_are_initialized():
        stays_outside("jax", "it had started its devices already")
        return
    make_client = backends.xla_client.make_c_api_client

    @functools.wraps(make_client)
    def wrapper(plugin_name: str, options: Any = None, *args: Any, **kwargs: Any) -> Any:
        if plugin_name == "cuda":
            options = _for_the_pool(options or {})
        return make_client(plugin_name, options, *args, **kwargs)

    backends.xla_client.make_c_api_client = wrapper
