"""The first thing that a worker's interpreter runs, before it imports the user's script."""

import contextlib
import importlib
import threading

from moorage import _core


def open_context_while_importing() -> None:
    """Opening a context and importing Dask each take most of a second, so they overlap.

    CUDA has then read CUDA_VISIBLE_DEVICES, and a script that sets it cannot move the worker.
    """
    # Its import sets a variable, which is not safe while another thread reads the environment.
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy")
    opening = threading.Thread(target=_try_to_open)
    opening.start()
    importlib.import_module("moorage.dask._nanny")
    opening.join()


def _try_to_open() -> None:
    # The worker's plugin tries again, from where a failure reaches whoever started the cluster.
    with contextlib.suppress(_core.Error):
        _core.open_context()
