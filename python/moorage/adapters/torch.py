"""PyTorch: a compiled subclass of its CUDA allocator, or else its own on top of the pool."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from moorage import _core
from moorage._sharing import notice, serves_cuda_malloc, stays_outside
from moorage.adapters.bridge import say_on_top_of_pool
from moorage.adapters.torch_bridge import bridge_for

torch: Any = sys.modules["torch"]


def attach() -> None:
    if torch.version.cuda is None:
        return
    try:
        _install(Path(torch.__path__[0]))
    except (_core.Error, OSError, subprocess.TimeoutExpired) as error:
        _keep_its_allocator(error)
    else:
        # Inherited, perhaps. Beside the bridge, PyTorch's allocator has memory that must stay put.
        os.environ.pop("MOORAGE_SERVE_TORCH", None)


def _install(torch_folder: Path) -> None:
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        raise _core.Error("PYTORCH_NO_CUDA_MEMORY_CACHING is set")
    bridge = bridge_for(torch_folder)
    if bridge is None:
        return
    install = bridge.load().moorage_torch_install
    install.restype = ctypes.c_char_p
    if reason := install():
        raise _core.Error(reason.decode())


def _keep_its_allocator(error: Exception) -> None:
    _core.on_shortage(torch.cuda.empty_cache)
    if not serves_cuda_malloc("torch"):
        stays_outside("torch", f"{error}. Its cache is emptied when another library runs short.")
        return
    say_on_top_of_pool("torch", "allocator", error)
    os.environ["MOORAGE_SERVE_TORCH"] = "1"
    if os.environ.get("MOORAGE_MEMORY") in ("managed", "system"):
        torch.cuda._lazy_call(_turn_off_expandable_segments)


def _turn_off_expandable_segments() -> None:
    """They map their own pages, and those can be neither managed nor system memory."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    changed = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if changed == settings:
        return
    notice("torch's expandable segments are turned off, so that the pool's mode applies")
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (newer or torch.cuda.memory._set_allocator_settings)(changed)
