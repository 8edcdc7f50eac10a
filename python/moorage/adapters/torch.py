"""PyTorch: a compiled subclass of its CUDA allocator."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from moorage import _core
from moorage._sharing import notice
from moorage.adapters.torch_bridge import bridge_for


def attach() -> None:
    torch = sys.modules["torch"]
    if torch.version.cuda is None:
        return
    try:
        _install(Path(torch.__path__[0]))
    except (_core.Error, OSError, subprocess.TimeoutExpired) as error:
        _core.on_shortage(torch.cuda.empty_cache)
        notice(
            f"torch keeps its own memory: {error}. "
            "Its cache will be emptied when another library runs short."
        )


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
